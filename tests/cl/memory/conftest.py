import os

# These need the test layer in the ICD loader from the start, so test_layer.py runs them.
collect_ignore = [] if "MOORAGE_TEST_LAYER" in os.environ else ["layered"]
