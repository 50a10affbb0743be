/* Convolution and max pooling of images [batch, height, width, channels]. */
#include "machine.h"

#include <math.h>

#define MOST_POOLED 64 /* the most pixels in a pooling window */
/* The most elements that an image or a filter may have in the sparse gradients, which read them
 * many times. */
#define MOST_SPARSE (1 << 20)

/* The geometry that `Window` in windows.py has computed. Each pair is (height, width). */
typedef struct {
    Size image[2], size[2], strides[2], dilations[2], before[2], after[2], out[2];
} Window;

static const Window *window_of(const Node *node) { return (const Window *)node->attrs.at; }

static bool has_images(const Value *x, Size count, const Size *sides, Size channels) {
    return has_shape(x, 4, (Size[]){count, sides[0], sides[1], channels});
}

static bool allocate_images(Value *out, Size count, const Size *sides, Size channels) {
    return allocate(out, NPY_FLOAT32, 4, 4, (Size[]){count, sides[0], sides[1], channels});
}

static Value without_padding(const Value *padded, const Size *before, const Size *sides) {
    Value rows = along(padded, 1, before[0], sides[0]);
    return along(&rows, 2, before[1], sides[1]);
}

/* Makes `out` the contiguous images, padded with zeros. */
static bool pad(const Value *x, const Size *before, const Size *after, Value *out) {
    Size sides[2];
    EACH(i, 2) sides[i] = before[i] + x->shape[1 + i] + after[i];
    if (sides[0] == x->shape[1] && sides[1] == x->shape[2]) return make_contiguous(x, out);
    if (!allocate_images(out, x->shape[0], sides, x->shape[3])) return false;
    fill_zeros(out);
    Value inside = without_padding(out, before, x->shape + 1);
    return copy_into(&inside, x);
}

/* Makes `patches` a matrix with a row for each output pixel, which holds its window's pixels. */
static void list_patches(Matrix *patches, const Value *padded, const Window *w) {
    const Size *step = padded->strides;
    patches->data = (float *)padded->data;
    list_offsets(patches->rows, 3, (Size[]){padded->shape[0], w->out[0], w->out[1]},
                 (Size[]){step[0], step[1] * w->strides[0], step[2] * w->strides[1]});
    list_offsets(patches->columns, 3, (Size[]){w->size[0], w->size[1], padded->shape[3]},
                 (Size[]){step[1] * w->dilations[0], step[2] * w->dilations[1], step[3]});
}

/* Makes `matrix` have the last axis of `x` as its columns, and the other three as its rows. */
static void list_flattened(Matrix *matrix, const Value *x) {
    matrix->data = (float *)x->data;
    list_offsets(matrix->rows, 3, x->shape, x->strides);
    list_offsets(matrix->columns, 1, x->shape + 3, x->strides + 3);
}

static Outcome convolve_in(const Window *w, const Value *x, const Value *filter, Value *out) {
    Size count = x->shape[0], channels = x->shape[3], outputs = filter->shape[3];
    Size pixels = count * w->out[0] * w->out[1], taps = w->size[0] * w->size[1] * channels;
    Value padded = {NOTHING};
    Product p = {0};
    bool is_ready = has_images(x, count, w->image, channels) &&
                    has_shape(filter, 4, (Size[]){w->size[0], w->size[1], channels, outputs}) &&
                    begin_product(&p, pixels, taps, outputs) &&
                    pad(x, w->before, w->after, &padded) &&
                    allocate_images(out, count, w->out, outputs);
    if (is_ready) {
        list_patches(&p.a, &padded, w), list_flattened(&p.b, filter), list_flattened(&p.c, out);
        multiply(&p);
    }
    release(&padded), release(&p.memory);
    return is_ready ? DONE : DECLINED;
}

Outcome convolve(const Node *node, Value **in, Value *out) {
    return convolve_in(window_of(node), in[0], in[1], out);
}

/* Returns whether to use the sparse gradients. If max pooling follows a convolution, at most a
 * quarter of `dy` is nonzero, and a ReLU halves that. The sparse gradients visit only the nonzero
 * elements, and take one row of the window at a time. */
AVX2 static bool is_sparse(const Window *w, const Value *dy, Size channels) {
    Size count = size_of(dy), nonzero = 0, run = w->size[1] * channels;
    if (w->dilations[1] != 1 || run < 48 || !is_contiguous(dy) || !count) return false;
    for (Size start = 0; start < count; start += 1 << 20) {
        int32_t found = 0; /* as wide as a float, which doubles the loop's speed */
        EACH(i, LESSER(count - start, 1 << 20)) found += ((float *)dy->data)[start + i] != 0;
        nonzero += found;
    }
    Size area = (w->image[0] + w->before[0] + w->after[0]) *
                (w->image[1] + w->before[1] + w->after[1]);
    Size filter = w->size[0] * run * dy->shape[3];
    return 4 * nonzero <= count && area * channels <= MOST_SPARSE && filter <= MOST_SPARSE;
}

/* Reads `count` weights that are `step` apart, and lists the nonzero ones. Returns their number. */
static inline Size list_terms(const float *weights, Size step, const Size *offsets, Size count,
                              Term *terms) {
    Size found = 0;
    EACH(i, count) {
        uint32_t bits; /* an integer is quicker to test and to move than a float */
        memcpy(&bits, weights + i * step, 4);
        uint64_t term = bits | (uint64_t)offsets[i] << 32;
        memcpy(terms + found, &term, 8);
        found += bits << 1 != 0;
    }
    return found;
}

/* Scratch memory for both sparse gradients: the filter with its output channels first, and the
 * lists of terms for one image. */
typedef struct {
    Value filter, lists;
    Size *pixels, *rows, *ends; /* where each window starts, and each output's filter */
    Term *terms;
} Sparse;

static bool begin_sparse(Sparse *s, const Window *w, const Value *padded, Size outputs) {
    Size pixels = w->out[0] * w->out[1], channels = padded->shape[3];
    Size items = 2 * pixels + outputs + pixels * outputs + 1;
    Size shape[] = {outputs, w->size[0], w->size[1], channels};
    if (!allocate(&s->filter, NPY_FLOAT32, 4, 4, shape) ||
        !allocate(&s->lists, NPY_INTP, sizeof(Size), 1, &items))
        return false;
    s->pixels = (Size *)s->lists.data, s->rows = s->pixels + pixels, s->ends = s->rows + outputs;
    s->terms = (Term *)(s->ends + pixels);
    list_offsets(s->pixels, 2, w->out,
                 (Size[]){padded->strides[1] * w->strides[0], padded->strides[2] * w->strides[1]});
    list_offsets(s->rows, 1, shape, s->filter.strides);
    return true;
}

/* A view of `Sparse.filter` with the usual order of axes. */
static Value outputs_last(const Value *filter) {
    Value view = *filter;
    EACH(axis, 4) {
        view.shape[axis] = filter->shape[(axis + 1) % 4];
        view.strides[axis] = filter->strides[(axis + 1) % 4];
    }
    return view;
}

static Outcome sparse_to_input(const Window *w, const Value *filter, const Value *dy, Value *out) {
    Size channels = filter->shape[2], outputs = dy->shape[3], pixels = w->out[0] * w->out[1];
    Size run = w->size[1] * channels, sides[2];
    EACH(i, 2) sides[i] = w->before[i] + w->image[i] + w->after[i];
    Sparse s = {0};
    Value padded = {NOTHING}, turned;
    bool is_ready = allocate_images(&padded, 1, sides, channels) &&
                    allocate_images(out, dy->shape[0], w->image, channels) &&
                    begin_sparse(&s, w, &padded, outputs) &&
                    (turned = outputs_last(&s.filter), copy_into(&turned, filter));
    for (Size image = 0; is_ready && image < dy->shape[0]; image++) {
        const float *slopes = (float *)dy->data + image * pixels * outputs;
        EACH(pixel, pixels) {
            Size start = pixel ? s.ends[pixel - 1] : 0;
            s.ends[pixel] =
                start + list_terms(slopes + pixel * outputs, 1, s.rows, outputs, s.terms + start);
        }
        fill_zeros(&padded);
        EACH(i, w->size[0]) EACH(pixel, pixels) {
            Size start = pixel ? s.ends[pixel - 1] : 0, count = s.ends[pixel] - start;
            float *row = (float *)(padded.data + i * w->dilations[0] * padded.strides[1]);
            if (count)
                add_terms(row + s.pixels[pixel], run, (float *)s.filter.data + i * run,
                          s.terms + start, count);
        }
        Value target = along(out, 0, image, 1);
        Value inside = without_padding(&padded, w->before, w->image);
        copy_into(&target, &inside);
    }
    release(&padded), release(&s.filter), release(&s.lists);
    return is_ready ? DONE : DECLINED;
}

static Outcome sparse_to_filter(const Window *w, const Value *x, const Value *dy, Value *out) {
    Size outputs = dy->shape[3], pixels = w->out[0] * w->out[1], run = w->size[1] * x->shape[3];
    Sparse s = {0};
    Value padded = {NOTHING};
    bool is_ready = pad(x, w->before, w->after, &padded) && begin_sparse(&s, w, &padded, outputs);
    if (is_ready) fill_zeros(&s.filter);
    for (Size image = 0; is_ready && image < x->shape[0]; image++) EACH(output, outputs) {
        const float *slopes = (float *)dy->data + image * pixels * outputs + output;
        Size count = list_terms(slopes, outputs, s.pixels, pixels, s.terms);
        EACH(i, w->size[0]) {
            Size row = image * padded.strides[0] + i * w->dilations[0] * padded.strides[1];
            add_terms((float *)s.filter.data + s.rows[output] + i * run, run,
                      (float *)(padded.data + row), s.terms, count);
        }
    }
    Value turned = outputs_last(&s.filter);
    is_ready = is_ready && make_contiguous(&turned, out);
    release(&padded), release(&s.filter), release(&s.lists);
    return is_ready ? DONE : DECLINED;
}

/* Computes the gradient for the input. With strides of 1, that is a convolution of the output's
 * gradient with the flipped filter. */
Outcome convolve_to_input(const Node *node, Value **in, Value *out) {
    const Window *w = window_of(node);
    Window back = *w;
    Value turned = *in[0];
    Size count = in[1]->shape[0];
    if (node->inputs.count > 2 && (!read_integer(in[2], &count) || count != in[1]->shape[0]))
        return DECLINED;
    if (!has_images(in[1], count, w->out, turned.shape[3])) return DECLINED;
    if (is_sparse(w, in[1], turned.shape[2])) return sparse_to_input(w, in[0], in[1], out);
    EACH(i, 2) {
        Size reach = (w->size[i] - 1) * w->dilations[i];
        back.image[i] = w->out[i], back.out[i] = w->image[i];
        back.before[i] = reach - w->before[i], back.after[i] = reach - w->after[i];
        if (w->strides[i] != 1 || back.before[i] < 0 || back.after[i] < 0) return DECLINED;
        turned.data += (turned.shape[i] - 1) * turned.strides[i], turned.strides[i] *= -1;
        turned.shape[2 + i] = in[0]->shape[3 - i], turned.strides[2 + i] = in[0]->strides[3 - i];
    }
    return convolve_in(&back, in[1], &turned, out);
}

Outcome convolve_to_filter(const Node *node, Value **in, Value *out) {
    const Window *w = window_of(node);
    Size count = in[0]->shape[0], channels = in[0]->shape[3], outputs = in[1]->shape[3];
    Size pixels = count * w->out[0] * w->out[1], taps = w->size[0] * w->size[1] * channels;
    Value padded = {NOTHING};
    Product p = {0};
    if (!has_images(in[0], count, w->image, channels) || !has_images(in[1], count, w->out, outputs))
        return DECLINED;
    if (is_sparse(w, in[1], channels)) return sparse_to_filter(w, in[0], in[1], out);
    bool is_ready = begin_product(&p, taps, pixels, outputs) &&
                    pad(in[0], w->before, w->after, &padded) &&
                    allocate(out, NPY_FLOAT32, 4, 4,
                             (Size[]){w->size[0], w->size[1], channels, outputs});
    if (is_ready) {
        Matrix patches = {NULL, p.a.columns, p.a.rows};
        list_patches(&patches, &padded, w), list_flattened(&p.b, in[1]), list_flattened(&p.c, out);
        p.a.data = patches.data;
        multiply(&p);
    }
    release(&padded), release(&p.memory);
    return is_ready ? DONE : DECLINED;
}

/* Lists the offsets of the pixels that one output's window covers, and returns their number. */
static inline Size list_seen(const Window *w, Size image, Size row, Size column, Size channels,
                             Size *seen) {
    Size top = row * w->strides[0] - w->before[0], left = column * w->strides[1] - w->before[1];
    Size bottom = LESSER(top + w->size[0], w->image[0]);
    Size right = LESSER(left + w->size[1], w->image[1]);
    Size count = 0;
    for (Size i = top > 0 ? top : 0; i < bottom; i++)
        for (Size j = left > 0 ? left : 0; j < right; j++)
            seen[count++] = ((image * w->image[0] + i) * w->image[1] + j) * channels;
    return count;
}

#define EACH_OUTPUT EACH(image, count) EACH(row, w->out[0]) EACH(column, w->out[1])

/* `pool` and `unpool` take eight channels at a time through a whole window, so that the running
 * result stays in a register. */
AVX2 static void pool(const Window *w, Size count, Size channels, const float *x, float *y) {
    Size seen[MOST_POOLED];
    EACH_OUTPUT {
        Size pixels = list_seen(w, image, row, column, channels, seen);
        for (Size c = 0; c < channels; c += 8) {
            __m256 most = _mm256_set1_ps(-INFINITY), nans = {0};
            EACH(n, pixels) {
                __m256 found = LOAD_FEW(x + seen[n] + c, channels - c);
                most = _mm256_max_ps(most, found);
                nans = _mm256_or_ps(nans, _mm256_cmp_ps(found, found, _CMP_UNORD_Q));
            }
            STORE_FEW(y + c, channels - c, _mm256_or_ps(most, nans)); /* all bits set is a NaN */
        }
        y += channels;
    }
}

Outcome max_pool(const Node *node, Value **in, Value *out) {
    const Window *w = window_of(node);
    Size count = in[0]->shape[0], channels = in[0]->shape[3];
    Value x;
    if (w->size[0] * w->size[1] > MOST_POOLED || !has_images(in[0], count, w->image, channels) ||
        !allocate_images(out, count, w->out, channels) || !make_contiguous(in[0], &x))
        return DECLINED;
    pool(w, count, channels, (float *)x.data, (float *)out->data);
    release(&x);
    return DONE;
}

/* If a window has equal maxima, the first gets the whole gradient. */
AVX2 static void unpool(const Window *w, Size count, Size channels, const float *x, const float *y,
                        const float *dy, float *dx) {
    Size seen[MOST_POOLED], each = w->image[0] * w->image[1] * channels;
    bool is_tiled = true; /* whether each pixel is in exactly one window */
    EACH(i, 2)
        is_tiled &= w->strides[i] == w->size[i] &&
                    w->out[i] * w->size[i] >= w->before[i] + w->image[i];
    if (!is_tiled) memset(dx, 0, count * each * sizeof(float));
    EACH_OUTPUT {
        Size pixels = list_seen(w, image, row, column, channels, seen);
        for (Size c = 0; c < channels; c += 8) {
            __m256 most = LOAD_FEW(y + c, channels - c), left = LOAD_FEW(dy + c, channels - c);
            EACH(n, pixels) {
                __m256 wins =
                    _mm256_cmp_ps(LOAD_FEW(x + seen[n] + c, channels - c), most, _CMP_EQ_OQ);
                __m256 share = _mm256_and_ps(wins, left);
                if (!is_tiled) share += LOAD_FEW(dx + seen[n] + c, channels - c);
                STORE_FEW(dx + seen[n] + c, channels - c, share);
                left = _mm256_andnot_ps(wins, left);
            }
        }
        y += channels, dy += channels;
    }
}

Outcome max_unpool(const Node *node, Value **in, Value *out) {
    const Window *w = window_of(node);
    Size count = in[0]->shape[0], channels = in[0]->shape[3];
    Value given[3] = {{NOTHING}};
    bool is_ready = w->size[0] * w->size[1] <= MOST_POOLED &&
                    allocate_images(out, count, w->image, channels);
    EACH(k, 3)
        is_ready = is_ready && has_images(in[k], count, k ? w->out : w->image, channels) &&
                   make_contiguous(in[k], &given[k]);
    if (is_ready)
        unpool(w, count, channels, (float *)given[0].data, (float *)given[1].data,
               (float *)given[2].data, (float *)out->data);
    EACH(k, 3) release(&given[k]);
    return is_ready ? DONE : DECLINED;
}
