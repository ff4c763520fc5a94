/* Native operators for onnxjit. This header is all that one needs: there is nothing to link.
 *
 *     ONNXJIT_OP int32_t my_op(void *block);
 *
 * The function returns 0, or any other number to fail the run. It is called without Python's GIL,
 * and by several threads at once if runs are concurrent. Tensors are dense and in C order. Outputs
 * start as zeros. Inputs must not be changed, and no pointer is valid after the call.
 *
 * The block is packed, in the machine's byte order:
 *
 *     u32    the block's length
 *     u32    the number of addresses
 *     u32    the extension's length
 *     u64    the extension's address
 *     u64[]  the addresses of the inputs and then of the outputs, 0 for one that is left out
 *     u32    the node's length
 *     u8[]   the serialized NodeProto
 *
 * The extension is int64s: its version (1), the number of inputs and of outputs, and then for each
 * address ONNX's element type (0 if left out), the rank and the sizes.
 */
#ifndef ONNXJIT_OP_H
#define ONNXJIT_OP_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef _WIN32
#define ONNXJIT_VISIBLE_ __declspec(dllexport)
#else
#define ONNXJIT_VISIBLE_ __attribute__((visibility("default")))
#endif
#ifdef __cplusplus
#define ONNXJIT_OP extern "C" ONNXJIT_VISIBLE_
#else
#define ONNXJIT_OP ONNXJIT_VISIBLE_
#endif

enum {
    ONNXJIT_ABSENT = 0,
    ONNXJIT_FLOAT = 1,
    ONNXJIT_UINT8 = 2,
    ONNXJIT_INT8 = 3,
    ONNXJIT_UINT16 = 4,
    ONNXJIT_INT16 = 5,
    ONNXJIT_INT32 = 6,
    ONNXJIT_INT64 = 7,
    ONNXJIT_BOOL = 9,
    ONNXJIT_FLOAT16 = 10,
    ONNXJIT_DOUBLE = 11,
    ONNXJIT_UINT32 = 12,
    ONNXJIT_UINT64 = 13,
    ONNXJIT_BFLOAT16 = 16
};

typedef struct {
    void *data;
    int64_t type; /* ONNXJIT_ABSENT, with a count of 0, for one that the node does not have */
    int64_t rank;
    const int64_t *shape;
    int64_t count; /* of elements */
} onnxjit_tensor;

typedef struct {
    const uint8_t *data; /* NULL if there is none */
    size_t size;
} onnxjit_bytes;

/* Names that end in an underscore are this header's own. */

static inline uint32_t onnxjit_u32_(const void *block, size_t offset) {
    uint32_t value;
    memcpy(&value, (const char *)block + offset, sizeof value);
    return value;
}

static inline void *onnxjit_address_(const void *block, size_t offset) {
    uint64_t value;
    memcpy(&value, (const char *)block + offset, sizeof value);
    return (void *)(uintptr_t)value;
}

static inline const int64_t *onnxjit_extension_(const void *block) {
    return (const int64_t *)onnxjit_address_(block, 12);
}

static inline onnxjit_tensor onnxjit_tensor_(const void *block, int64_t index, int exists) {
    onnxjit_tensor tensor = {NULL, ONNXJIT_ABSENT, 0, NULL, 0};
    const int64_t *entry = onnxjit_extension_(block) + 3;
    if (!exists) return tensor;
    for (int64_t i = 0; i < index; i++) entry += 2 + entry[1];
    tensor.data = onnxjit_address_(block, 20 + 8 * (size_t)index);
    tensor.type = entry[0];
    tensor.rank = entry[1];
    tensor.shape = entry + 2;
    tensor.count = tensor.type != ONNXJIT_ABSENT;
    for (int64_t axis = 0; axis < tensor.rank; axis++) tensor.count *= tensor.shape[axis];
    return tensor;
}

/* Tensors */

static inline int64_t onnxjit_input_count(const void *block) {
    return onnxjit_extension_(block)[1];
}

static inline int64_t onnxjit_output_count(const void *block) {
    return onnxjit_extension_(block)[2];
}

static inline onnxjit_tensor onnxjit_input(const void *block, int64_t index) {
    return onnxjit_tensor_(block, index, index >= 0 && index < onnxjit_input_count(block));
}

static inline onnxjit_tensor onnxjit_output(const void *block, int64_t index) {
    int exists = index >= 0 && index < onnxjit_output_count(block);
    return onnxjit_tensor_(block, onnxjit_input_count(block) + index, exists);
}

/* The node and its attributes */

static inline onnxjit_bytes onnxjit_node(const void *block) {
    size_t offset = 20 + 8 * (size_t)onnxjit_u32_(block, 4);
    onnxjit_bytes node = {(const uint8_t *)block + offset + 4, onnxjit_u32_(block, offset)};
    return node;
}

static inline uint64_t onnxjit_varint_(onnxjit_bytes *rest) {
    uint64_t value = 0;
    for (int shift = 0; rest->size && shift < 64; shift += 7) {
        uint8_t byte = *rest->data++;
        rest->size--;
        value |= (uint64_t)(byte & 127) << shift;
        if (byte < 128) break;
    }
    return value;
}

/* Moves on in a protobuf message to the next field with that number, and gives its bytes. */
static inline onnxjit_bytes onnxjit_next_(onnxjit_bytes *rest, uint64_t number) {
    onnxjit_bytes none = {NULL, 0};
    while (rest->size) {
        uint64_t key = onnxjit_varint_(rest), wire = key & 7;
        uint64_t size = wire == 2 ? onnxjit_varint_(rest) : wire == 1 ? 8 : wire == 5 ? 4 : 0;
        onnxjit_bytes field = *rest;
        if (wire == 0) onnxjit_varint_(rest);
        if (size > rest->size) break;
        rest->data += size;
        rest->size -= (size_t)size;
        field.size -= rest->size;
        if (key >> 3 == number) return field;
    }
    return none;
}

static inline float onnxjit_float_(onnxjit_bytes field) {
    uint32_t bits = 0;
    float value;
    for (size_t i = 0; i < field.size && i < 4; i++) bits |= (uint32_t)field.data[i] << 8 * i;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The serialized AttributeProto of that name. */
static inline onnxjit_bytes onnxjit_attribute(const void *block, const char *name) {
    onnxjit_bytes rest = onnxjit_node(block), attribute;
    while ((attribute = onnxjit_next_(&rest, 5)).data) {
        onnxjit_bytes fields = attribute, own = onnxjit_next_(&fields, 1);
        if (own.data && own.size == strlen(name) && !memcmp(own.data, name, own.size)) break;
    }
    return attribute;
}

/* These give `otherwise` if the node has no attribute of that name and type. */
static inline int64_t onnxjit_int(const void *block, const char *name, int64_t otherwise) {
    onnxjit_bytes fields = onnxjit_attribute(block, name), again = fields;
    onnxjit_bytes type = onnxjit_next_(&again, 20), value = onnxjit_next_(&fields, 3);
    return onnxjit_varint_(&type) == 2 ? (int64_t)onnxjit_varint_(&value) : otherwise;
}

static inline float onnxjit_float(const void *block, const char *name, float otherwise) {
    onnxjit_bytes fields = onnxjit_attribute(block, name), again = fields;
    onnxjit_bytes type = onnxjit_next_(&again, 20), value = onnxjit_next_(&fields, 2);
    return onnxjit_varint_(&type) == 1 ? onnxjit_float_(value) : otherwise;
}

/* It does not end in a zero byte. */
static inline onnxjit_bytes onnxjit_string(const void *block, const char *name) {
    onnxjit_bytes fields = onnxjit_attribute(block, name);
    return onnxjit_next_(&fields, 4);
}

/* These fill in up to `room` values of a list, and return how many it has. */
static inline size_t onnxjit_ints(const void *block, const char *name, int64_t *to, size_t room) {
    onnxjit_bytes fields = onnxjit_attribute(block, name), item;
    size_t count = 0;
    for (; (item = onnxjit_next_(&fields, 8)).data; count++)
        if (count < room) to[count] = (int64_t)onnxjit_varint_(&item);
    return count;
}

static inline size_t onnxjit_floats(const void *block, const char *name, float *to, size_t room) {
    onnxjit_bytes fields = onnxjit_attribute(block, name), item;
    size_t count = 0;
    for (; (item = onnxjit_next_(&fields, 7)).data; count++)
        if (count < room) to[count] = onnxjit_float_(item);
    return count;
}

#endif
