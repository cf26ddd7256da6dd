#pragma once

#include "nn/norm.h"

/// Linear layers, the MLP and embeddings.
namespace dstrain::nn {

/// The deviation of initial weights that BERT and GPT-2 made usual.
inline constexpr float kInitialDeviation = 0.02F;

/// A layer's output, short of its last bias, and its input again. A residual connection that starts from
/// `input` has its gradient added in the layer's own matrix product.
struct Branch : Sum {
  Value input;

  /// The same output, as that of a longer branch which began at `start`.
  [[nodiscard]] Branch from(const Value& start) const { return {{x, bias}, start}; }
};

struct LinearOptions {
  float deviation = kInitialDeviation;
  bool has_bias = true;
  bool transposed = false;  ///< Whether the weight is stored [in, out], as GPT-2's are.
};

struct Linear : ops::Linear {
  struct Part {
    std::string name;
    std::int64_t out;
  };

  Linear(const Scope& scope, std::int64_t in, std::int64_t out, const LinearOptions& options = {});
  /// Several layers on one input, computed as one product with their outputs side by side.
  Linear(const Scope& scope, std::int64_t in, const std::vector<Part>& parts,
         const LinearOptions& options = {});
  /// A layer on parameters that are already declared. `matrix` is [out, in].
  explicit Linear(params::Param* matrix, params::Param* vector = nullptr)
      : ops::Linear{matrix, vector}, width(matrix->tensors.front().shape.front()) {}

  [[nodiscard]] Branch operator()(const Value& x) const;
  /// Counts the FLOPs for a traced x, and returns what the products allocate. For layers that fuse this one.
  [[nodiscard]] Allocations trace(const Value& x) const;

  std::int64_t width = 0;  ///< Of the output.
};

Value gelu(const Sum& x, kernels::Gelu form);

/// down(GELU(up(x))).
struct Mlp {
  Linear up;
  Linear down;
  kernels::Gelu form;

  [[nodiscard]] Branch operator()(const Value& x) const;
  /// residual + dropout(the output), for where no norm comes next to compute it. The last product may then.
  [[nodiscard]] Value add_to(const Value& residual, const Value& x, const Dropout& dropout) const;
};

/// down(SiLU(gate(x)) up(x)) (Shazeer, 2020).
struct GatedMlp {
  Linear gate_and_up;
  Linear down;

  [[nodiscard]] Branch operator()(const Value& x) const;
};

/// The sum of a row from each of several tables, chosen by a token's id, position or type. It begins a model.
class Embedding {
 public:
  struct Table {
    Scope scope;
    std::int64_t rows;
    ops::PackedBatch::Field ids;   ///< kTokens, kPositions or kTypes.
    std::int32_t padding_id = -1;  ///< An id whose row gets no gradient from here.
    std::int32_t first_row = 0;    ///< That of the id 0.
  };

  Embedding(const std::vector<Table>& tables, std::int64_t width, float deviation = kInitialDeviation);

  /// `placeholder` is the first block's input.
  [[nodiscard]] Sum operator()(const Value& placeholder) const;

 private:
  std::vector<ops::Lookup> lookups_;
  std::int64_t width_;
};

}  // namespace dstrain::nn
