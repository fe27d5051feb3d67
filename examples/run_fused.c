// Runs a fused SavedModel on one sequence through TensorFlow's C API, with no Python, and prints one output.
// docs/deployment.md shows how to build and call it.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tensorflow/c/c_api.h"

static const char kUsage[] =
    "usage: run_fused OP_LIBRARY MODEL OUTPUT_TENSOR INPUT_TENSOR=ID,ID,... ...\n"
    "`saved_model_cli show --dir MODEL --tag_set serve --signature_def serving_default` lists the tensors.\n";

static void Fail(const char* subject, const char* cause) {
  fprintf(stderr, "error: %s: %s\n", subject, cause);
  exit(1);
}

static void Check(const char* subject, const TF_Status* status) {
  if (TF_GetCode(status) != TF_OK) Fail(subject, TF_Message(status));
}

// `name` is NODE or NODE:INDEX. It is cut at the colon.
static TF_Output FindTensor(TF_Graph* graph, char* name, TF_DataType type) {
  char* colon = strchr(name, ':');
  if (colon) *colon = '\0';
  const TF_Output tensor = {TF_GraphOperationByName(graph, name), colon ? atoi(colon + 1) : 0};
  if (!tensor.oper || tensor.index < 0 || tensor.index >= TF_OperationNumOutputs(tensor.oper)) {
    Fail(name, "the model has no such tensor");
  }
  if (TF_OperationOutputType(tensor) != type) Fail(name, "this example takes int32 inputs and a float output");
  return tensor;
}

// "101,2166,102" as a tensor of shape [1, 3].
static TF_Tensor* ParseSequence(const char* text) {
  int64_t shape[] = {1, 1};
  for (const char* c = text; *c; ++c) shape[1] += *c == ',';
  TF_Tensor* tensor = TF_AllocateTensor(TF_INT32, shape, 2, shape[1] * sizeof(int32_t));
  int32_t* ids = TF_TensorData(tensor);
  const char* next = text;
  for (int64_t i = 0; i < shape[1]; ++i) {
    char* end;
    const long long id = strtoll(next, &end, 10);
    if (end == next || (*end && *end != ',') || id != (int32_t)id) Fail(text, "expected integers between commas");
    ids[i] = (int32_t)id;
    next = end + 1;
  }
  return tensor;
}

int main(int argc, char** argv) {
  if (argc < 5) {
    fputs(kUsage, stderr);
    return 2;
  }
  const char* op_library = argv[1];
  const char* model = argv[2];
  TF_Status* status = TF_NewStatus();

  // This is all that a fused model needs beyond a stock one: loading the library registers BertOp.
  TF_Library* library = TF_LoadLibrary(op_library, status);
  Check(op_library, status);

  const char* tag = "serve";
  TF_Graph* graph = TF_NewGraph();
  TF_SessionOptions* options = TF_NewSessionOptions();
  TF_Session* session = TF_LoadSessionFromSavedModel(options, NULL, model, &tag, 1, graph, NULL, status);
  Check(model, status);

  const TF_Output output = FindTensor(graph, argv[3], TF_FLOAT);
  const int num_inputs = argc - 4;
  TF_Output inputs[num_inputs];
  TF_Tensor* values[num_inputs];
  for (int i = 0; i < num_inputs; ++i) {
    char* name = argv[4 + i];
    char* equals = strchr(name, '=');
    if (!equals) Fail(name, "expected INPUT_TENSOR=ID,ID,...");
    *equals = '\0';
    inputs[i] = FindTensor(graph, name, TF_INT32);
    values[i] = ParseSequence(equals + 1);
  }

  TF_Tensor* result = NULL;
  TF_SessionRun(session, NULL, inputs, values, num_inputs, &output, &result, 1, NULL, 0, NULL, status);
  Check(model, status);
  const float* numbers = TF_TensorData(result);
  for (int64_t i = 0; i < TF_TensorElementCount(result); ++i) printf("%.7g\n", numbers[i]);

  TF_DeleteTensor(result);
  for (int i = 0; i < num_inputs; ++i) TF_DeleteTensor(values[i]);
  TF_DeleteSession(session, status);
  TF_DeleteSessionOptions(options);
  TF_DeleteGraph(graph);
  TF_DeleteLibraryHandle(library);
  TF_DeleteStatus(status);
  return 0;
}
