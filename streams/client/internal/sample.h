/* Checking a sample's fields, and laying them out as a record and an opening. */
#ifndef RANKTIDE_SAMPLE_H
#define RANKTIDE_SAMPLE_H

#include <inttypes.h>

#include "arrays.h"
#include "failure.h"
#include "frames.h"

enum { MOST_NAME_BYTES = 255, MOST_SAMPLE_BYTES = 1 << 30 };

typedef struct {
    char name[MOST_NAME_BYTES + 1];
    int type, axes;
    bool in_blocks;
    int64_t shape[RANKTIDE_MAX_AXES]; /* of the whole field */
    int64_t offset[RANKTIDE_MAX_AXES], extent[RANKTIDE_MAX_AXES];
    size_t whole_bytes, bytes;
    const void *data; /* NULL if it is among the sample's copies, at `copied_at` */
    size_t copied_at;
} Field;

/* Its fields are in the order in which they were given. */
typedef struct {
    Buffer fields, copies;
    bool blocks_only; /* the other fields come from rank 0, so their data may be anything here */
} Sample;

static inline size_t field_count(const Buffer *fields) { return fields->size / sizeof(Field); }
static inline Field *field_at(const Buffer *fields, size_t i) {
    return (Field *)(void *)fields->data + i;
}

static inline Field *field_named(const Buffer *fields, const char *name, size_t likely) {
    for (size_t count = field_count(fields), step = 0; step < count; step++) {
        Field *field = field_at(fields, (likely + step) % count);
        if (!strcmp(field->name, name)) return field;
    }
    return NULL;
}

static inline const void *field_data(const Sample *sample, const Field *field) {
    return field->data || !field->bytes ? field->data : sample->copies.data + field->copied_at;
}

typedef struct {
    char text[32 + 22 * RANKTIDE_MAX_AXES];
} Description;

static inline Description describe(const Field *field) {
    Description said = {"missing"};
    if (!field) return said;
    int at = sprintf(said.text, "%s of shape (", type_of(field->type)->name);
    for (int axis = 0; axis < field->axes; axis++)
        at += sprintf(said.text + at, "%s%" PRId64, axis ? ", " : "", field->shape[axis]);
    strcpy(said.text + at, field->axes == 1 ? ",)" : ")");
    return said;
}

/* It stops growing once it is past the limit, so it cannot overflow. */
static inline size_t bytes_of(const int64_t *shape, int axes, size_t width) {
    for (int axis = 0; axis < axes; axis++)
        width = least(width * least((uint64_t)shape[axis], MOST_SAMPLE_BYTES + 1),
                      MOST_SAMPLE_BYTES + 1);
    return width;
}

static inline bool field_measure(Field *field, const ranktide_field *given, Failure *failure) {
    const char *name = field->name;
    bool empty = false; /* such a block may lie past the end, as a fixed stride leaves it */
    for (int axis = 0; axis < given->axes; axis++) {
        field->in_blocks |= given->global_shape[axis] || given->offset[axis];
        empty |= !given->shape[axis];
    }
    for (int axis = 0; axis < given->axes; axis++) {
        int64_t extent = field->extent[axis] = given->shape[axis];
        int64_t offset = field->offset[axis] = given->offset[axis];
        int64_t whole = field->shape[axis] = field->in_blocks ? given->global_shape[axis] : extent;
        if (extent < 0)
            return fail(failure, RANKTIDE_INVALID, "Field '%s' has a negative length.", name);
        if (offset < 0 || whole < 0 || (!empty && offset > whole - extent))
            return fail(failure, RANKTIDE_INVALID,
                        "The block of field '%s' has offset %" PRId64 " and length %" PRId64
                        " on axis %d, but global_shape has %" PRId64 " there. Offsets and axes "
                        "count from 0.",
                        name, offset, extent, axis, whole);
    }
    size_t width = type_of(field->type)->bytes;
    field->whole_bytes = bytes_of(field->shape, field->axes, width);
    field->bytes = bytes_of(field->extent, field->axes, width);
    if (field->whole_bytes > MOST_SAMPLE_BYTES)
        return fail(failure, RANKTIDE_INVALID,
                    "Field '%s' is %s, but a sample holds 1 GiB at most.", name,
                    describe(field).text);
    return true;
}

/* Unless it is `lasting`, the data is copied at once. */
static inline bool sample_add(Sample *sample, const ranktide_field *given, bool lasting,
                              Failure *failure) {
    const char *name = given->name ? given->name : "";
    int type = 0;
    memcpy(&type, &given->type,
           least(sizeof type, sizeof given->type)); /* it may be no enum's value */
    if (!*name || strlen(name) > MOST_NAME_BYTES)
        return fail(failure, RANKTIDE_INVALID,
                    "A field's name takes 1 to %d bytes; rename '%.40s'.", MOST_NAME_BYTES, name);
    if (field_named(&sample->fields, name, 0))
        return fail(failure, RANKTIDE_INVALID,
                    "Two fields of a sample are named '%s'. Is a put missing between them?", name);
    if (field_count(&sample->fields) == MOST_FIELDS)
        return fail(failure, RANKTIDE_INVALID, "A sample has %d fields at most.", MOST_FIELDS);
    if (!type_of(type))
        return fail(failure, RANKTIDE_INVALID,
                    "Field '%s' needs a type, such as RANKTIDE_FLOAT64, not %d.", name, type);
    if (given->axes < 0 || given->axes > RANKTIDE_MAX_AXES)
        return fail(failure, RANKTIDE_INVALID, "Field '%s' has %d axes, but may have 0 to %d.",
                    name, given->axes, RANKTIDE_MAX_AXES);
    if (given->axes < RANKTIDE_MAX_AXES && given->shape[given->axes])
        return fail(failure, RANKTIDE_INVALID,
                    "The shape of field '%s' has more than its %d axes. Set `axes`.", name,
                    given->axes);
    if (!buffer_reserve(&sample->fields, sizeof(Field))) return fail_for_memory(failure);
    Field *field = field_at(&sample->fields, field_count(&sample->fields));
    memset(field, 0, sizeof *field);
    strcpy(field->name, name);
    field->type = type, field->axes = given->axes;
    if (!field_measure(field, given, failure)) return false;
    if (sample->blocks_only && !field->in_blocks) field->bytes = 0;
    if (field->bytes && !given->data)
        return fail(failure, RANKTIDE_INVALID, "The data of field '%s' is NULL.", name);
    sample->fields.size += sizeof *field;
    if (!field->bytes || (lasting && in_c_order(given))) {
        field->data = given->data;
        return true;
    }
    if (!buffer_reserve(&sample->copies, field->bytes)) return fail_for_memory(failure);
    field->copied_at = sample->copies.size;
    copy_in_c_order(sample->copies.data + field->copied_at, given, field->bytes);
    sample->copies.size += field->bytes;
    return true;
}

static inline bool field_is_finite(const Sample *sample, const Field *field, uint64_t index,
                                   Failure *failure) {
    return all_finite(type_of(field->type), field_data(sample, field), field->bytes) ||
           fail(failure, RANKTIDE_NOT_FINITE,
                "Field '%s' of sample %" PRIu64 " is not finite: it holds a NaN or an infinity, "
                "which this stream refuses. The solver may have diverged. If such values are "
                "meant, as in a land mask, give run.stream finite=False, or a list of the fields "
                "to check.",
                field->name, index);
}

static inline bool sample_is_finite(const Sample *sample, uint64_t index, Failure *failure) {
    for (size_t i = 0; i < field_count(&sample->fields); i++)
        if (!field_is_finite(sample, field_at(&sample->fields, i), index, failure)) return false;
    return true;
}

/* Each of the `names` follows its own length. */
static inline bool named_fields_are_finite(const Sample *sample, const Buffer *names,
                                           uint64_t index, Failure *failure) {
    Cursor rest = {names->data, names->size, false};
    while (rest.left) {
        char name[MOST_NAME_BYTES + 1];
        if (!cursor_text(&rest, name, sizeof name))
            return fail(failure, RANKTIDE_INVALID,
                        "finite lists a name that no field can have. Correct the name.");
        const Field *field = field_named(&sample->fields, name, 0);
        if (!field && !sample->blocks_only)
            return fail(failure, RANKTIDE_INVALID,
                        "finite lists the field '%s', which the sample lacks. Correct the name.",
                        name);
        if (field && !field_is_finite(sample, field, index, failure)) return false;
    }
    return true;
}

#endif
