// One forward pass of a Llama decoder over a few tokens, on a CPU. cpu_decoder.py builds and calls it.
// Weights and the KV cache are float32, or bfloat16 if BF16 is defined. Sums are in float32.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <omp.h>

#ifdef __AVX512F__
#include <immintrin.h>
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
#else
typedef float Stored;
static inline float widen(Stored value) { return value; }
static inline Stored narrow(float value) { return value; }
#endif

// `put` stores element i of a linear layer's input. `multiply_add` takes 2 * LANES weights and inputs.
#if defined(BF16) && defined(__AVX512BF16__)
typedef Stored Input;
static inline void put(Input* x, size_t i, float value) { x[i] = narrow(value); }
static inline Floats multiply_add(Floats sums, const Stored* weight, const Input* x) {
    return _mm512_dpbf16_ps(sums, (__m512bh) * (const Words*)weight, (__m512bh) * (const Words*)x);
}
#elif defined(BF16)
// A shift and a mask widen the even and the odd weights, so the inputs are stored in that order too.
typedef float Input;
static inline void put(Input* x, size_t i, float value) {
    x[i - i % (2 * LANES) + i % 2 * LANES + i % (2 * LANES) / 2] = value;
}
static inline Floats multiply_add(Floats sums, const Stored* weight, const Input* x) {
    Words pairs = *(const Words*)weight;
    sums += (Floats)(pairs << 16) * *(const Floats*)x;
    return sums + (Floats)(pairs & 0xffff0000u) * *(const Floats*)(x + LANES);
}
#else
typedef float Input;
static inline void put(Input* x, size_t i, float value) { x[i] = value; }
static inline Floats multiply_add(Floats sums, const Stored* weight, const Input* x) {
    sums += *(const Floats*)weight * *(const Floats*)x;
    return sums + *(const Floats*)(weight + LANES) * *(const Floats*)(x + LANES);
}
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

// Adds up the lanes of each of a tile's four rows.
static inline void total(const Floats* sums, float* out) {
#ifdef __AVX512F__
    auto interleaved = [](__m512 a, __m512 b) { return _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b); };
    __m512 low = interleaved(sums[0], sums[1]), high = interleaved(sums[2], sums[3]);
    __m512 all = _mm512_shuffle_ps(low, high, 0x44) + _mm512_shuffle_ps(low, high, 0xee);
    all += _mm512_shuffle_f32x4(all, all, 0x4e);
    _mm_storeu_ps(out, _mm512_castps512_ps128(all) + _mm512_extractf32x4_ps(all, 1));
#else
#pragma GCC unroll 4
    for (int row = 0; row < TILE_ROWS; row++) {
        Floats s = sums[row];
        out[row] = ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
    }
#endif
}

template <int TOKENS>
static void tile(const Stored* weight, const Input* x, int64_t width, float (*out)[TILE_ROWS]) {
    Floats sums[TOKENS][TILE_ROWS];
#pragma GCC unroll 16
    for (int i = 0; i < TOKENS * TILE_ROWS; i++) sums[i / TILE_ROWS][i % TILE_ROWS] = Floats{};
    for (int64_t i = 0; i < width; i += 2 * LANES)
#pragma GCC unroll 4
        for (int row = 0; row < TILE_ROWS; row++) {
            __builtin_prefetch(weight + TILE_ROWS * (width + i) +
                               row * 2 * LANES);  // the next tile, in order
#pragma GCC unroll 4
            for (int t = 0; t < TOKENS; t++)
                sums[t][row] = multiply_add(sums[t][row], weight + row * width + i, x + t * width + i);
        }
#pragma GCC unroll 4
    for (int t = 0; t < TOKENS; t++) total(sums[t], out[t]);
}

// Calls emit(token, row, x[token] . weight[row]) for this thread's rows. It does not wait for the others.
template <class Emit>
static void linear(const Stored* weight, int64_t rows, int64_t width, const Input* x, int64_t tokens,
                   Emit emit) {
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

static void rms_norm(const Pass& p, const Stored* weight, const float* x, int64_t tokens, Input* out) {
#pragma omp for
    for (int64_t token = 0; token < tokens; token++) {
        const float* values = x + token * p.width;
        float squares = 0;
        for (int64_t i = 0; i < p.width; i++) squares += values[i] * values[i];
        float scale = 1 / std::sqrt(squares / p.width + float(p.epsilon));
        for (int64_t i = 0; i < p.width; i++)
            put(out, token * p.width + i, values[i] * scale * widen(weight[i]));
    }
}

static void rotate(const Pass& p, int64_t token, float* head) {
    const float *cos = p.cos + token * p.head_dim, *sin = p.sin + token * p.head_dim;
    for (int64_t i = 0, half = p.head_dim / 2; i < half; i++) {
        float a = head[i], b = head[i + half];
        head[i] = a * cos[i] - b * sin[i], head[i + half] = b * cos[i] + a * sin[i];
    }
}

// Replaces `query` with its attention over `length` keys and values. A constant `dim` keeps it in registers.
__attribute__((always_inline)) static inline void attend(float* __restrict query, const Stored* keys,
                                                         const Stored* values, int64_t length, int64_t dim,
                                                         float* __restrict scores) {
    float best = -INFINITY, sum = 0, scale = 1 / std::sqrt(float(dim));
    for (int64_t at = 0; at < length; at++) {
        float score = 0;
#pragma GCC unroll 4
        for (int64_t i = 0; i < dim; i++) score += query[i] * widen(keys[at * dim + i]);
        best = std::max(best, scores[at] = score * scale);
    }
    for (int64_t at = 0; at < length; at++) sum += scores[at] = std::exp(scores[at] - best);
    std::fill_n(query, dim, 0.f);
    for (int64_t at = 0; at < length; at++) {
        float share = scores[at] / sum;
#pragma GCC unroll 4
        for (int64_t i = 0; i < dim; i++) query[i] += share * widen(values[at * dim + i]);
    }
}

extern "C" void forward(const Pass* pass) {
    const Pass& p = *pass;
    const int64_t tokens = p.rows * p.count, dim = p.head_dim, q_width = p.heads * dim,
                  kv_width = p.kv_heads * dim;
    // The scratch space has six parts with room for the widest activation, then each thread's scores.
    const int64_t part = tokens * std::max({p.width, p.mlp_width, q_width});
    float *q = p.scratch, *k = q + part, *v = k + part, *gate = v + part;
    Input *x = (Input*)(gate + part), *gated = (Input*)(gate + 2 * part);
    auto into = [](float* out, int64_t width) {
        return [=](int64_t t, int64_t i, float y) { out[t * width + i] = y; };
    };
    auto add_to_hidden = [&](int64_t t, int64_t i, float y) { p.hidden[t * p.width + i] += y; };
#pragma omp parallel num_threads(p.threads)
    {
        float* scores = p.scratch + 6 * part + omp_get_thread_num() * p.capacity;
        for (int64_t index = 0; index < p.layer_count; index++) {
            const Layer& layer = p.layers[index];
            auto cached = [&](int64_t is_value, int64_t row, int64_t head, int64_t slot) {
                return p.cache +
                       ((((index * 2 + is_value) * p.rows + row) * p.kv_heads + head) * p.capacity + slot) *
                           dim;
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
                std::transform(k + job * dim, k + (job + 1) * dim, cached(0, token / p.count, head, slot),
                               narrow);
                std::transform(v + job * dim, v + (job + 1) * dim, cached(1, token / p.count, head, slot),
                               narrow);
            }
#pragma omp for
            for (int64_t job = 0; job < tokens * p.heads; job++) {
                int64_t token = job / p.heads, row = token / p.count,
                        head = job % p.heads / (p.heads / p.kv_heads);
                int64_t first = p.padding[row], length = p.used + token % p.count + 1 - first;
                rotate(p, token, q + job * dim);
                const Stored *keys = cached(0, row, head, first), *values = cached(1, row, head, first);
                if (dim == 64)
                    attend(q + job * dim, keys, values, length, 64, scores);
                else
                    attend(q + job * dim, keys, values, length, dim, scores);
                for (int64_t i = job * dim; i < (job + 1) * dim; i++) put(x, i, q[i]);
            }
            linear(layer.o, p.width, q_width, x, tokens, add_to_hidden);
#pragma omp barrier
            rms_norm(p, layer.mlp_norm, p.hidden, tokens, x);
            // A static schedule gives a thread the same rows of both, so there is no barrier between them.
            linear(layer.gate, p.mlp_width, p.width, x, tokens, into(gate, p.mlp_width));
            linear(layer.up, p.mlp_width, p.width, x, tokens, [&](int64_t t, int64_t i, float y) {
                float g = gate[t * p.mlp_width + i];
                put(gated, t * p.mlp_width + i, y * g / (1 + std::exp(-g)));
            });
#pragma omp barrier
            linear(layer.down, p.width, p.mlp_width, gated, tokens, add_to_hidden);
#pragma omp barrier
        }
        rms_norm(p, p.norm, p.hidden + (tokens - p.wanted) * p.width, p.wanted, x);
        linear(p.head, p.vocabulary, p.width, x, p.wanted, into(p.logits, p.vocabulary));
    }
}
