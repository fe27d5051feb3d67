// Reads typed values from a JSON document, with errors that name their path.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "description/require.h"

namespace model_modifier {

class Field {
 public:
  // The root of a document.
  static Field Parse(std::string_view text);

  // Throws for the first key, here or below, that nothing has asked for.
  void RefuseUnreadKeys() const;

  std::optional<Field> Find(const char* key) const;
  Field operator[](const char* key) const;
  std::vector<Field> Items() const;
  // Empty if the key is absent.
  std::vector<Field> ItemsOf(const char* key) const;

  bool is_object() const;
  bool is_null() const;
  // The JSON of a value that has been read whole.
  std::string Dump() const;

  bool Flag() const;
  std::string Text() const;
  size_t Count(size_t least, size_t most) const;
  // Below `count`, which is how many `things` there are.
  size_t Index(size_t count, const char* things) const;
  size_t Choice(const std::vector<std::string_view>& names) const;
  // A number, "inf" or "-inf".
  double Number() const;
  float Finite() const;
  float NotNegative() const;
  // Little-endian float32 in base64.
  std::vector<float> Floats() const;

  // The same, with a default for a key that is absent.
  template <class T>
  T Get(const char* key, T (Field::*read)() const, std::type_identity_t<T> absent = {}) const {
    const std::optional<Field> field = Find(key);
    return field ? (*field.*read)() : absent;
  }

  void Require(bool condition, std::string_view fault) const;
  const std::string& pointer() const { return pointer_; }

 private:
  struct Document;
  Field(std::shared_ptr<Document> document, const nlohmann::json& value, std::string path, std::string pointer)
      : document_(std::move(document)), value_(&value), path_(std::move(path)), pointer_(std::move(pointer)) {}
  Field Member(const std::string& key, const nlohmann::json& value) const;

  std::shared_ptr<Document> document_;
  const nlohmann::json* value_;
  std::string path_, pointer_;
};

}  // namespace model_modifier
