// One forward pass of a Llama decoder over a few tokens, on a CPU. cpu_decoder.py builds and calls it.
// Weights and the KV cache are float32, or bfloat16 if BF16 is defined. All arithmetic is in float32.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <omp.h>

#ifdef __AVX512F__
constexpr int LANES = 16, TILE_TOKENS = 4;
#else
constexpr int LANES = 8, TILE_TOKENS = 2;  // there are half as many registers
#endif
constexpr int TILE_ROWS = 4;
typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

#ifdef BF16
typedef uint16_t Stored;
static inline float widen(Stored value) {
    uint32_t bits = uint32_t(value) << 16;
    float result;
    std::memcpy(&result, &bits, 4);
    return result;
}
static inline Stored narrow(float value) {  // to nearest, ties to even
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
// A shift and a mask widen the even and the odd elements, so `place` puts the inputs in that order too.
static inline void load(const Stored* from, Floats& first, Floats& second) {
    Words pairs = *(const Words*)from;
    first = (Floats)(pairs << 16), second = (Floats)(pairs & 0xffff0000u);
}
static inline size_t place(size_t i) { return i - i % (2 * LANES) + i % 2 * LANES + i % (2 * LANES) / 2; }
#else
typedef float Stored;
static inline float widen(Stored value) { return value; }
static inline Stored narrow(float value) { return value; }
static inline void load(const Stored* from, Floats& first, Floats& second) {
    first = *(const Floats*)from, second = *(const Floats*)(from + LANES);
}
static inline size_t place(size_t i) { return i; }
#endif

struct Layer {
    const Stored *attention_norm, *q, *k, *v, *o, *mlp_norm, *gate, *up, *down;
};

struct Pass {
    int64_t threads, layer_count, width, mlp_width, heads, kv_heads, head_dim, vocabulary;
    int64_t rows, count;     // each row gets `count` tokens
    int64_t capacity, used;  // slots of a cache row, and how many were filled before this pass
    int64_t wanted;          // how many of the last tokens get logits
    double epsilon;
    const Layer* layers;
    const Stored *norm, *head;
    Stored* cache;           // [layers, 2, rows, kv_heads, capacity, head_dim]
    const int64_t* padding;  // [rows]: the unused slots at the start of each
    const float *cos, *sin;  // [tokens, head_dim]
    float *hidden, *logits;  // [tokens, width], which starts as the embeddings; [wanted, vocabulary]
    float* scratch;
};

static inline float total(Floats sums) {
    typedef float Four __attribute__((vector_size(16)));
    Four parts[LANES / 4], sum = {};
    std::memcpy(parts, &sums, sizeof sums);
    for (Four part : parts) sum += part;
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

template <int TOKENS>
static inline void tile(const Stored* weight, const float* x, int64_t width, float (*out)[TILE_ROWS]) {
    Floats sums[TOKENS][TILE_ROWS] = {};
    for (int64_t i = 0; i < width; i += 2 * LANES)
#pragma GCC unroll 4
        for (int row = 0; row < TILE_ROWS; row++) {
            Floats first, second;
            load(weight + row * width + i, first, second);
            __builtin_prefetch(weight + TILE_ROWS * (width + i) + row * 2 * LANES);  // the next tile, in order
#pragma GCC unroll 4
            for (int token = 0; token < TOKENS; token++) {
                sums[token][row] += first * *(const Floats*)(x + token * width + i);
                sums[token][row] += second * *(const Floats*)(x + token * width + i + LANES);
            }
        }
#pragma GCC unroll 4
    for (int token = 0; token < TOKENS; token++)
#pragma GCC unroll 4
        for (int row = 0; row < TILE_ROWS; row++) out[token][row] = total(sums[token][row]);
}

// Calls emit(token, row, x[token] . weight[row]) for this thread's rows. It does not wait for the others.
template <class Emit>
static void linear(const Stored* weight, int64_t rows, int64_t width, const float* x, int64_t tokens, Emit emit) {
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < rows; row += TILE_ROWS)
        for (int64_t token = 0, done; token < tokens; token += done) {
            float out[TILE_TOKENS][TILE_ROWS];
            done = tokens - token >= TILE_TOKENS ? TILE_TOKENS : tokens - token >= 2 ? 2 : 1;
            auto kernel = done == 1 ? tile<1> : done == 2 ? tile<2> : tile<TILE_TOKENS>;
            kernel(weight + row * width, x + token * width, width, out);
            for (int t = 0; t < done; t++)
                for (int r = 0; r < TILE_ROWS; r++) emit(token + t, row + r, out[t][r]);
        }
}

static void rms_norm(const Pass& p, const Stored* weight, const float* x, int64_t tokens, float* out) {
#pragma omp for
    for (int64_t token = 0; token < tokens; token++) {
        const float* values = x + token * p.width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (int64_t i = 0; i < p.width; i++) squares += values[i] * values[i];
        float scale = 1 / std::sqrt(squares / p.width + float(p.epsilon));
        for (int64_t i = 0; i < p.width; i++) out[place(token * p.width + i)] = values[i] * scale * widen(weight[i]);
    }
}

static void rotate(const Pass& p, int64_t token, float* head) {
    const float *cos = p.cos + token * p.head_dim, *sin = p.sin + token * p.head_dim;
    for (int64_t i = 0, half = p.head_dim / 2; i < half; i++) {
        float a = head[i], b = head[i + half];
        head[i] = a * cos[i] - b * sin[i], head[i + half] = b * cos[i] + a * sin[i];
    }
}

// Replaces `query` with its attention over `length` keys and values.
static void attend(float* query, const Stored* keys, const Stored* values, int64_t length, int64_t dim, float* scores) {
    float best = -INFINITY, sum = 0, scale = 1 / std::sqrt(float(dim));
    for (int64_t at = 0; at < length; at++) {
        float score = 0;
#pragma omp simd reduction(+ : score)
        for (int64_t i = 0; i < dim; i++) score += query[i] * widen(keys[at * dim + i]);
        best = std::max(best, scores[at] = score * scale);
    }
    for (int64_t at = 0; at < length; at++) sum += scores[at] = std::exp(scores[at] - best);
    std::fill_n(query, dim, 0.f);
    for (int64_t at = 0; at < length; at++) {
        float share = scores[at] / sum;
#pragma omp simd
        for (int64_t i = 0; i < dim; i++) query[i] += share * widen(values[at * dim + i]);
    }
}

extern "C" void forward(const Pass* pass) {
    const Pass& p = *pass;
    const int64_t tokens = p.rows * p.count, dim = p.head_dim, q_width = p.heads * dim, kv_width = p.kv_heads * dim;
    // The scratch space has six parts with room for the widest activation, then each thread's scores.
    const int64_t part = tokens * std::max({p.width, p.mlp_width, q_width});
    float *x = p.scratch, *q = x + part, *k = q + part, *v = k + part, *gate = v + part, *gated = gate + part;
    auto into = [](float* out, int64_t width) { return [=](int64_t t, int64_t i, float y) { out[t * width + i] = y; }; };
    auto add_to_hidden = [&](int64_t t, int64_t i, float y) { p.hidden[t * p.width + i] += y; };
#pragma omp parallel num_threads(p.threads)
    {
        float* scores = gated + part + omp_get_thread_num() * p.capacity;
        for (int64_t index = 0; index < p.layer_count; index++) {
            const Layer& layer = p.layers[index];
            auto cached = [&](int64_t is_value, int64_t row, int64_t head, int64_t slot) {
                return p.cache + ((((index * 2 + is_value) * p.rows + row) * p.kv_heads + head) * p.capacity + slot) * dim;
            };
            rms_norm(p, layer.attention_norm, p.hidden, tokens, x);
            linear(layer.q, q_width, p.width, x, tokens, into(q, q_width));
            linear(layer.k, kv_width, p.width, x, tokens, into(k, kv_width));
            linear(layer.v, kv_width, p.width, x, tokens, into(v, kv_width));
#pragma omp barrier
#pragma omp for
            for (int64_t job = 0; job < tokens * p.kv_heads; job++) {
                int64_t token = job / p.kv_heads, head = job % p.kv_heads, slot = p.used + token % p.count;
                rotate(p, token, k + job * dim);
                std::transform(k + job * dim, k + (job + 1) * dim, cached(0, token / p.count, head, slot), narrow);
                std::transform(v + job * dim, v + (job + 1) * dim, cached(1, token / p.count, head, slot), narrow);
            }
#pragma omp for
            for (int64_t job = 0; job < tokens * p.heads; job++) {
                int64_t token = job / p.heads, row = token / p.count, head = job % p.heads / (p.heads / p.kv_heads);
                int64_t first = p.padding[row], length = p.used + token % p.count + 1 - first;
                rotate(p, token, q + job * dim);
                attend(q + job * dim, cached(0, row, head, first), cached(1, row, head, first), length, dim, scores);
                for (int64_t i = job * dim; i < (job + 1) * dim; i++) x[place(i)] = q[i];
            }
            linear(layer.o, p.width, q_width, x, tokens, add_to_hidden);
#pragma omp barrier
            rms_norm(p, layer.mlp_norm, p.hidden, tokens, x);
            // A static schedule gives a thread the same rows of both, so there is no barrier between them.
            linear(layer.gate, p.mlp_width, p.width, x, tokens, into(gate, p.mlp_width));
            linear(layer.up, p.mlp_width, p.width, x, tokens, [&](int64_t t, int64_t i, float y) {
                float g = gate[t * p.mlp_width + i];
                gated[place(t * p.mlp_width + i)] = y * g / (1 + std::exp(-g));
            });
#pragma omp barrier
            linear(layer.down, p.width, p.mlp_width, gated, tokens, add_to_hidden);
#pragma omp barrier
        }
        rms_norm(p, p.norm, p.hidden + (tokens - p.wanted) * p.width, p.wanted, x);
        linear(p.head, p.vocabulary, p.width, x, p.wanted, into(p.logits, p.vocabulary));
    }
}
