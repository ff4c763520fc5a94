/* Scale: y = factor * x. See native_operator.py for how to build and register it. */
#include <onnxjit_op.h>

ONNXJIT_OP int32_t scale(void *block) {
    onnxjit_tensor x = onnxjit_input(block, 0), y = onnxjit_output(block, 0);
    if (x.type != ONNXJIT_FLOAT) return 1;
    float factor = onnxjit_float(block, "factor", 1.0f);
    for (int64_t i = 0; i < x.count; i++) ((float *)y.data)[i] = factor * ((float *)x.data)[i];
    return 0;
}
