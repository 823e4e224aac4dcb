"""A model as frozen values, what each operator means, and rewrites of it. Private as a whole."""
