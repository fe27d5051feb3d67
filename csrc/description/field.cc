#include "description/field.h"

#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

namespace model_modifier {

struct Field::Document {
  nlohmann::json root;
  std::unordered_set<const nlohmann::json*> read;
};

Field Field::Parse(std::string_view text) {
  const auto document = std::make_shared<Document>();
  try {
    document->root = nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    // The library's message quotes the text, which may be no UTF-8.
    const std::string_view message = error.what();
    Refuse("the description is not valid JSON: ", message.substr(0, message.find("; last read")));
  }
  return Field(document, document->root, "", "");
}

Field Field::Member(const std::string& key, const nlohmann::json& value) const {
  return Field(document_, value, path_.empty() ? key : path_ + "." + key, pointer_ + "/" + key);
}

void Field::RefuseUnreadKeys() const {
  if (value_->is_array()) {
    for (const Field& item : Items()) item.RefuseUnreadKeys();
  } else if (is_object()) {
    for (const auto& [key, value] : value_->items()) {
      const Field member = Member(key, value);
      member.Require(document_->read.contains(&value), "is an unknown key");
      member.RefuseUnreadKeys();
    }
  }
}

std::optional<Field> Field::Find(const char* key) const {
  Require(is_object(), "must be an object");
  const auto found = value_->find(key);
  if (found == value_->end()) return std::nullopt;
  document_->read.insert(&*found);
  return Member(key, *found);
}

Field Field::operator[](const char* key) const {
  const std::optional<Field> field = Find(key);
  if (!field) Member(key, *value_).Require(false, "is missing");
  return *field;
}

std::vector<Field> Field::Items() const {
  Require(value_->is_array(), "must be a list");
  std::vector<Field> items;
  for (const nlohmann::json& item : *value_) {
    const std::string index = std::to_string(items.size());
    items.push_back(Field(document_, item, path_ + "[" + index + "]", pointer_ + "/" + index));
  }
  return items;
}

std::vector<Field> Field::ItemsOf(const char* key) const { return Get(key, &Field::Items); }

bool Field::is_object() const { return value_->is_object(); }
bool Field::is_null() const { return value_->is_null(); }

std::string Field::Dump() const {
  RefuseUnreadKeys();  // which also bounds the depth
  return value_->dump();
}

bool Field::Flag() const {
  Require(value_->is_boolean(), "must be true or false");
  return value_->get<bool>();
}

std::string Field::Text() const {
  Require(value_->is_string(), "must be a string");
  return value_->get<std::string>();
}

size_t Field::Count(size_t least, size_t most) const {
  Require(value_->is_number_integer(), "must be an integer");
  const auto count = value_->get<size_t>();
  if (!value_->is_number_unsigned() || count < least || count > most) {
    Require(false, Join("is ", value_->dump(), ", but must be at least ", least, " and at most ", most));
  }
  return count;
}

size_t Field::Index(size_t count, const char* things) const {
  Require(value_->is_number_integer(), "must be an integer");
  const auto index = value_->get<size_t>();
  if (index >= count)
    Require(false, Join("is ", value_->dump(), ", which is not there among the ", count, " ", things));
  return index;
}

size_t Field::Choice(const std::vector<std::string_view>& names) const {
  const std::string name = Text();
  const size_t index = std::ranges::find(names, name) - names.begin();
  if (index < names.size()) return index;
  std::string fault = "is '" + name + "', but must be one of";
  for (const std::string_view known : names) fault += Join(known == names.front() ? " " : ", ", known);
  Require(false, fault);
  return index;
}

double Field::Number() const {
  if (*value_ == "inf") return INFINITY;
  if (*value_ == "-inf") return -INFINITY;
  Require(value_->is_number(), "must be a number, \"inf\" or \"-inf\"");
  return value_->get<double>();
}

float Field::Finite() const {
  const float number = value_->is_number() ? value_->get<float>() : NAN;
  Require(std::isfinite(number), "must be a finite number");
  return number;
}

float Field::NotNegative() const {
  Require(Finite() >= 0, "must be finite and not negative");
  return Finite();
}

std::vector<float> Field::Floats() const {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const std::string text = Text();
  std::string bytes;
  uint32_t bits = 0, count = 0;
  for (const char letter : std::string_view(text).substr(0, text.find_last_not_of('=') + 1)) {
    const size_t digit = kDigits.find(letter);
    Require(digit < kDigits.size(), "must be base64");
    bits = bits << 6 | digit, count += 6;
    if (count >= 8) bytes.push_back(static_cast<char>(bits >> (count -= 8)));
  }
  Require(bytes.size() % sizeof(float) == 0, "must hold whole float32 numbers");
  std::vector<float> values(bytes.size() / sizeof(float));
  std::ranges::copy(bytes, reinterpret_cast<char*>(values.data()));
  Require(std::ranges::all_of(values, [](float value) { return std::isfinite(value); }), "must be finite");
  return values;
}

void Field::Require(bool condition, std::string_view fault) const {
  if (!condition) Refuse(path_.empty() ? "the description" : path_, " ", fault);
}

}  // namespace model_modifier
