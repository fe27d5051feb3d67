#include "encoder/table.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace model_modifier {
namespace {

constexpr int kZero = 2048, kLimit = 2047;

size_t RowBytes(const TableDescription& table) {
  return table.rounded ? sizeof(float) + table.size + DivideUp(table.size, 2) : sizeof(float) * table.size;
}

void CopyRow(const TableView& table, size_t row, size_t size, float* out) {
  const float* from = table.data + row * table.row_stride;
  for (size_t c = 0; c < size; ++c) out[c] = from[c * table.column_stride];
}

void Round(const float* __restrict values, size_t size, uint8_t* __restrict stored) {
  // Compared as integers, NaN is the largest magnitude, so it reaches the scale and with it the result.
  int32_t largest_bits = 0;
  for (size_t c = 0; c < size; ++c)
    largest_bits = std::max(largest_bits, std::bit_cast<int32_t>(values[c]) & INT32_MAX);
  const float largest = std::bit_cast<float>(largest_bits), scale = largest / kLimit;
  const float inverse = largest > 1e-30f ? kLimit / largest : 0;
  // Adding 1.5·2²³ rounds to an integer and leaves it in the lowest bits.
  const auto code = [&](size_t c) { return std::bit_cast<uint32_t>(values[c] * inverse + (0x1.8p23f + kZero)); };
  std::memcpy(stored, &scale, sizeof scale);
  uint8_t *high = stored + sizeof scale, *low = high + size;
  const size_t half = DivideUp(size, 2);
  for (size_t c = 0; c < size; ++c) high[c] = static_cast<uint8_t>(code(c) >> 4);
  for (size_t c = 0; c < half; ++c) low[c] = code(c) & 15;
  for (size_t c = half; c < size; ++c) low[c - half] |= static_cast<uint8_t>(code(c) << 4);
}

void Widen(const uint8_t* __restrict stored, size_t size, float* __restrict values) {
  float scale;
  std::memcpy(&scale, stored, sizeof scale);
  const uint8_t *high = stored + sizeof scale, *low = high + size;
  const size_t half = DivideUp(size, 2);
  for (size_t c = 0; c < half; ++c) values[c] = static_cast<float>((high[c] << 4 | (low[c] & 15)) - kZero) * scale;
  for (size_t c = half; c < size; ++c)
    values[c] = static_cast<float>((high[c] << 4 | low[c - half] >> 4) - kZero) * scale;
}

}  // namespace

size_t StoredTableBytes(const TableDescription& table) { return table.rows * RowBytes(table); }

void StoreTable(const TableDescription& table, Tensors weights, std::byte* stored) {
  const TableView view = ViewOfTable(table, weights);
  std::vector<float> values(table.size);
  for (size_t row = 0; row < table.rows; ++row, stored += RowBytes(table)) {
    CopyRow(view, row, table.size, table.rounded ? values.data() : reinterpret_cast<float*>(stored));
    if (table.rounded) Round(values.data(), table.size, reinterpret_cast<uint8_t*>(stored));
  }
}

TableView ViewOfTable(const TableDescription& table, Tensors weights) {
  if (table.source.stored) {
    return {.data = weights[*table.source.stored].floats(),
            .rows = table.rows,
            .row_stride = table.size,
            .column_stride = 1};
  }
  const View& view = table.view;
  return {.data = weights[*view.weight].floats() + view.offset,
          .rows = table.rows,
          .row_stride = view.strides[0],
          .column_stride = view.strides[1]};
}

void ReadTableRow(const TableDescription& table, Tensors weights, size_t row, float* scratch, float* out) {
  if (table.rounded && table.source.stored) {
    return Widen(static_cast<const uint8_t*>(weights[*table.source.stored].data) + row * RowBytes(table), table.size,
                 out);
  }
  CopyRow(ViewOfTable(table, weights), row, table.size, out);
  if (!table.rounded) return;
  Round(out, table.size, reinterpret_cast<uint8_t*>(scratch));
  Widen(reinterpret_cast<uint8_t*>(scratch), table.size, out);
}

}  // namespace model_modifier
