// What the device says of itself, and what its compiler takes.

static struct { cl_device_info what; size_t size; char value[4096]; } facts[MAX_FACTS];

void report(cl_device_info what, const void *value, size_t size)
{
    facts[fact_count].what = what, facts[fact_count].size = size;
    memcpy(facts[fact_count++].value, value, size);
}

static const void *fact(cl_device_info what, size_t *size)
{
    for (int at = 0; at < fact_count; at++)
        if (facts[at].what == what) return *size = facts[at].size, facts[at].value;
    return NULL;
}

// A fact of 64 bits; all ones if the device does not report it.
static uint64_t limit(cl_device_info what)
{
    uint64_t number = UINT64_MAX;
    size_t size;
    const void *value = fact(what, &size);
    if (value) memcpy(&number, value, sizeof number);
    return number;
}

static cl_int answer(const void *value, size_t size, size_t room, void *out, size_t *needed)
{
    if (out && room < size) return CL_INVALID_VALUE;
    if (out) memcpy(out, value, size);
    if (needed) *needed = size;
    return CL_SUCCESS;
}

static cl_int device_info(cl_device_id device, cl_device_info what, size_t room, void *out,
                          size_t *needed)
{
    size_t size;
    const void *value = fact(what, &size);
    if (value) return answer(value, size, room, out, needed);
    return driver->clGetDeviceInfo(device, what, room, out, needed);
}

static int divides_exactly(void)
{
    return limit(CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
}

// Without exact division, a quotient of two generated floats becomes a product with a reciprocal.
static void write_source(FILE *out, const char *source)
{
    regex_t quotient;
    regmatch_t found[3];
    regcomp(&quotient, "\\b(v[0-9]+) / (v[0-9]+)\\b", REG_EXTENDED);
    for (; !divides_exactly() && !regexec(&quotient, source, 3, found, 0); source += found->rm_eo) {
        fwrite(source, 1, found->rm_so, out);
        fprintf(out, "ROUGHLY(%.*s, ", found[1].rm_eo - found[1].rm_so, source + found[1].rm_so);
        fprintf(out, "%.*s)", found[2].rm_eo - found[2].rm_so, source + found[2].rm_so);
    }
    fputs(source, out);
    regfree(&quotient);
}

static cl_program create_program(cl_context context, cl_uint count, const char **sources,
                                 const size_t *lengths, cl_int *status)
{
    if (count != 1 || lengths) return fail(status, broken("the layer takes one terminated string"));
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    fputs("#define ROUGHLY(a, b) (__builtin_classify_type(a) == 8 ? a * (1 / b) : a / b)\n", out);
    fputs("#pragma GCC poison quad complex imaginary pipe generic\n", out);
    if (!limit(CL_DEVICE_DOUBLE_FP_CONFIG)) fputs("#pragma GCC poison double\n", out);
    if (traits & NO_COMPILER) fputs("#error This compiler builds nothing.\n", out);
    write_source(out, *sources);
    fclose(out);
    cl_program program =
        driver->clCreateProgramWithSource(context, 1, (const char **)&text, NULL, status);
    free(text);
    return program;
}

static cl_int build(cl_program program, cl_uint count, const cl_device_id *devices,
                    const char *options, void (*notify)(cl_program, void *), void *data)
{
    if (!divides_exactly() && options && strstr(options, "correctly-rounded"))
        return broken("exact division is not on offer");
    return driver->clBuildProgram(program, count, devices, options, notify, data);
}
