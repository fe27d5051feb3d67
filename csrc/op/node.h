// The description of a BertOp node of any format. This is the only reader of format 1, whose attributes it translates.
#pragma once

#include <functional>
#include <string>

namespace tensorflow {
class AttrValue;
}

namespace model_modifier {

// Returns null if the node has no attribute of that name.
using Attributes = std::function<const tensorflow::AttrValue*(const char* name)>;

std::string DescriptionOfAttributes(const Attributes& attributes);
std::string DescriptionOfNode(const std::string& serialised_node_def);

}  // namespace model_modifier
