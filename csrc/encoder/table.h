// Lookup tables, which are read in place.
//
// A compact model stores a table as float [rows, size], or if it is rounded, each row as:
//
//   scale  float
//   high   uint8 [size]            the upper 8 of a value's 12 bits
//   low    uint8 [(size + 1) / 2]  the lower 4: the first half of the values in the low nibbles, the rest in the high
//
// A value is (its 12 bits - 2048) · scale. A plain model rounds each row in the same way as it looks it up.
#pragma once

#include "description/description.h"

namespace model_modifier {

size_t StoredTableBytes(const TableDescription& table);
void StoreTable(const TableDescription& table, Tensors weights, std::byte* stored);

// Of a table that is not both compact and rounded.
TableView ViewOfTable(const TableDescription& table, Tensors weights);

// Writes a row's `size` values. `scratch` has room for RowScratch(size) floats.
void ReadTableRow(const TableDescription& table, Tensors weights, size_t row, float* scratch, float* out);
constexpr size_t RowScratch(size_t size) { return size + 1; }

}  // namespace model_modifier
