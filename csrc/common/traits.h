// The type of each operand of a kernel, and what follows from it. Host code reads this too.
#pragma once

#include "base.h"

namespace b200_attn {

// Defined only for the types that the kernels know, so that any other fails to compile.
template <DataType kType>
struct Element;

template <>
struct Element<DataType::kBf16> {
  static constexpr int kBytes = 2;
  static constexpr bool kHasRangeOfFloat = true;
  static constexpr float kLargest = 0x1.fep127F;
};

template <>
struct Element<DataType::kFp16> {
  static constexpr int kBytes = 2;
  static constexpr bool kHasRangeOfFloat = false;
  static constexpr float kLargest = 65504.0F;
};

template <>
struct Element<DataType::kInt8> {
  static constexpr int kBytes = 1;
};

template <>
struct Element<DataType::kE4m3> {
  static constexpr int kBytes = 1;
  static constexpr bool kHasRangeOfFloat = false;
  static constexpr float kLargest = 448.0F;
};

// The operands of a kernel that computes in the type of its caller's tensors.
template <DataType kType>
struct UniformOperands {
  static constexpr Precision kPrecision = Precision::kExact;
  static constexpr DataType kQueryType = kType;
  static constexpr DataType kKeyType = kType;
  static constexpr DataType kProbabilityType = kType;
  static constexpr DataType kValueType = kType;
  static constexpr DataType kOutputType = kType;
  static constexpr DataType kBiasType = kType;  // of an attn_mask that is neither bool nor fp32
  static constexpr bool kValuesAreTransposed = false;
};

// The operands of a kernel for which eight_bit/quantise.cu has prepared the caller's tensors.
template <DataType kType>
struct EightBitOperands {
  static constexpr Precision kPrecision = Precision::kEightBit;
  static constexpr DataType kQueryType = DataType::kInt8;
  static constexpr DataType kKeyType = DataType::kInt8;
  static constexpr DataType kProbabilityType = DataType::kE4m3;
  static constexpr DataType kValueType = DataType::kE4m3;
  static constexpr DataType kOutputType = kType;
  static constexpr DataType kBiasType = kType;
  static constexpr bool kValuesAreTransposed = true;
};

using Bf16EightBit = EightBitOperands<DataType::kBf16>;
using Fp16EightBit = EightBitOperands<DataType::kFp16>;
using Bf16Operands = UniformOperands<DataType::kBf16>;
using Fp16Operands = UniformOperands<DataType::kFp16>;

// What a row of variants.def says, and the base of each family's Config.
template <class Operands, int kHeadDim_, Masking kMasking_, Tuning kTuning_>
struct Variant : Operands {
  static constexpr int kHeadDim = kHeadDim_;
  static constexpr Masking kMasking = kMasking_;
  static constexpr Tuning kTuning = kTuning_;
  static constexpr bool kMasked = kMasking != Masking::kNone;
  static constexpr bool kGathers = kMasking == Masking::kSparse;
  static constexpr bool kIsEightBit = Operands::kPrecision == Precision::kEightBit;
  static_assert(!kIsEightBit || kHeadDim == kEightBitHeadDim);

  // Where V has the range of a float, O may overflow, and its item is then computed again.
  static constexpr bool kHasRedo = Element<Operands::kValueType>::kHasRangeOfFloat;

  static constexpr int kQueryRowBytes = kHeadDim * Element<Operands::kQueryType>::kBytes;
  static constexpr int kKeyRowBytes = kHeadDim * Element<Operands::kKeyType>::kBytes;
  static constexpr int kOutputRowBytes = kHeadDim * Element<Operands::kOutputType>::kBytes;
  static_assert(Element<Operands::kValueType>::kBytes == Element<Operands::kKeyType>::kBytes,
                "K and V share the slots of one ring");
};

}  // namespace b200_attn
