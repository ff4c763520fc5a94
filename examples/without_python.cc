// A program on ONNX Runtime's own headers. It runs a model on inputs of ones, with each open size 1.
//
//   onnxjit export model.onnx -o out
//   c++ -std=c++17 without_python.cc -I ONNXRUNTIME_HEADERS -L out -lonnxruntime -Wl,-rpath,out
//   ./a.out model.onnx

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <filesystem>
#include <iostream>

Ort::Value ones(const Ort::TypeInfo &declared) {
  auto type = declared.GetTensorTypeAndShapeInfo().GetElementType();
  auto shape = declared.GetTensorTypeAndShapeInfo().GetShape();
  std::replace(shape.begin(), shape.end(), -1, 1);
  Ort::AllocatorWithDefaultOptions allocator;
  auto value = Ort::Value::CreateTensor(allocator, shape.data(), shape.size(), type);
  auto count = value.GetTensorTypeAndShapeInfo().GetElementCount();
  if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) {
    std::fill_n(value.GetTensorMutableData<float>(), count, 1);
  } else if (type == ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64) {
    std::fill_n(value.GetTensorMutableData<int64_t>(), count, 1);
  } else {
    throw std::runtime_error("This example feeds only float and int64.");
  }
  return value;
}

int main(int count, char **arguments) try {
  if (count != 2) throw std::runtime_error("Name a model.");
  Ort::Env environment;
  Ort::Session session(environment, std::filesystem::path(arguments[1]).c_str(), {});
  Ort::IoBinding binding(session);
  auto inputs = session.GetInputNames(), outputs = session.GetOutputNames();
  for (size_t i = 0; i < inputs.size(); i++) {
    binding.BindInput(inputs[i].c_str(), ones(session.GetInputTypeInfo(i)));
  }
  auto cpu = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  for (auto &name : outputs) binding.BindOutput(name.c_str(), cpu);
  session.Run({}, binding);

  std::cout << Ort::GetBuildInfoString() << "\n";
  auto values = binding.GetOutputValues();
  for (size_t i = 0; i < values.size(); i++) {
    auto info = values[i].GetTensorTypeAndShapeInfo();
    std::cout << outputs[i] << " has " << info.GetElementCount() << " elements";
    if (info.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT && info.GetElementCount()) {
      std::cout << ", of which the first is " << *values[i].GetTensorData<float>();
    }
    std::cout << "\n";
  }
} catch (const std::exception &error) {
  std::cerr << error.what() << "\n";
  return 1;
}
