/* The native operators of test_custom.py. */
#include <onnxjit_op.h>

unsigned char last_block[4096];
int calls;

ONNXJIT_OP int32_t record(void *block) {
    uint32_t length;
    memcpy(&length, block, 4);
    memcpy(last_block, block, length);
    return 0;
}

/* Adds to its output, and fails at a negative first element. */
ONNXJIT_OP int32_t accumulate(void *block) {
    onnxjit_tensor x = onnxjit_input(block, 0), y = onnxjit_output(block, 0);
    calls++;
    for (int64_t i = 0; i < x.count; i++) ((float *)y.data)[i] += ((float *)x.data)[i];
    return x.count && *(float *)x.data < 0 ? -7 : 0;
}

ONNXJIT_OP int32_t describe(void *block) {
    double *out = (double *)onnxjit_output(block, 1).data;
    int64_t ints[2];
    float floats[3];
    *out++ = onnxjit_input_count(block);
    *out++ = onnxjit_output_count(block);
    for (int i = 0; i < 4; i++) {
        onnxjit_tensor x = onnxjit_input(block, i);
        *out++ = x.type * 1000 + x.rank * 100 + x.count;
    }
    *out++ = onnxjit_input(block, 0).shape[1];
    *out++ = !onnxjit_input(block, 1).data && !onnxjit_output(block, 0).data;
    *out++ = onnxjit_int(block, "count", 9);
    *out++ = onnxjit_int(block, "zero", 9);
    *out++ = onnxjit_int(block, "coun", 9);
    *out++ = onnxjit_float(block, "ratio", 9);
    *out++ = onnxjit_float(block, "count", 9);
    *out++ = onnxjit_string(block, "mode").size + onnxjit_string(block, "mode").data[0];
    *out++ = onnxjit_ints(block, "axes", ints, 2);
    *out++ = ints[1];
    *out++ = onnxjit_floats(block, "scales", floats, 3);
    *out++ = floats[1];
    return 0;
}
