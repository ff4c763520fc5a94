// A client of ONNX Runtime's C API, which `c_api.py` steers: c_api MODEL THREADS FOLDER.
// The folder has the feeds, and gets the outputs. Each line of input is a command and a number,
// and is answered with one number.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <optional>
#include <thread>

using Path = std::filesystem::path;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

double status_field(const std::string &name) {
  std::ifstream file("/proc/self/status");
  for (std::string word; file >> word;) {
    if (double number; word == name && file >> number) return number;
  }
  return 0;
}

// The list has a line for each tensor: its name, type, rank and sizes.
struct Feed {
  std::vector<std::string> names;
  std::vector<const char *> pointers;
  std::vector<Ort::Value> values;

  explicit Feed(const Path &start) {
    std::ifstream list(start.string() + ".txt"), data(start.string() + ".bin", std::ios::binary);
    Ort::AllocatorWithDefaultOptions allocator;
    std::string name;
    for (int type, rank; list >> name >> type >> rank; names.push_back(name)) {
      std::vector<int64_t> shape(rank);
      for (auto &size : shape) list >> size;
      auto &value = values.emplace_back(
          Ort::Value::CreateTensor(allocator, shape.data(), rank, ONNXTensorElementDataType(type)));
      data.read(value.GetTensorMutableData<char>(), value.GetTensorSizeInBytes());
    }
    for (auto &each : names) pointers.push_back(each.c_str());
  }
};

int main(int, char **arguments) try {
  Path folder = arguments[3];
  Feed feeds[] = {Feed(folder / "feed0"), Feed(folder / "feed1")};
  std::optional<Ort::Env> environment;
  Ort::Session session(nullptr);
  std::vector<std::string> names;
  std::vector<const char *> wanted;
  auto run = [&](size_t turn) {
    auto &feed = feeds[turn % 2];
    return session.Run(Ort::RunOptions(nullptr), feed.pointers.data(), feed.values.data(),
                       feed.values.size(), wanted.data(), wanted.size());
  };
  auto timed = [&](size_t turn, size_t runs) {
    double start = now();
    for (size_t i = 0; i < runs; i++) run(turn + i);
    return (now() - start) / runs;
  };

  std::string command;
  for (double number, answer; std::cin >> command >> number; std::cout << answer << std::endl) {
    double start = now();
    answer = 0;
    if (command == "open") {
      environment.emplace(ORT_LOGGING_LEVEL_ERROR);
      Ort::SessionOptions options;
      options.SetIntraOpNumThreads(std::stoi(arguments[2]));
      session = Ort::Session(*environment, Path(arguments[1]).c_str(), options);
      answer = now() - start;
      names = session.GetOutputNames(), wanted.clear();
      for (auto &name : names) wanted.push_back(name.c_str());
    } else if (command == "close") {
      session = Ort::Session(nullptr), environment.reset();
    } else if (command == "run") {
      answer = timed(0, number);
    } else if (command == "latency") {  // the median over so many seconds
      size_t batch = std::max(1.0, 1e-4 / timed(1, 1));
      std::vector<double> times;
      while (now() < start + number || times.size() < 2) times.push_back(timed(times.size(), batch));
      std::sort(times.begin(), times.end());
      answer = (times[times.size() / 2] + times[(times.size() - 1) / 2]) / 2;
    } else if (command == "crowd") {  // four threads make so many runs each
      std::vector<std::thread> threads;
      for (int i = 0; i < 4; i++) threads.emplace_back(timed, i, number);
      for (auto &thread : threads) thread.join();
    } else if (command == "save") {
      std::ofstream file(folder / "outputs.bin", std::ios::binary);
      for (auto &value : run(number)) {
        file.write(value.GetTensorData<char>(), value.GetTensorSizeInBytes());
      }
    } else {
      answer = status_field(command + ":");
    }
  }
} catch (const std::exception &error) {
  std::cerr << error.what() << std::endl;
  return 1;
}
