#include "registry.h"

#include <map>
#include <string>

namespace torch2jax::registry {
namespace {

struct Target {
  nanobind::handle runner;
  std::map<Queue, FastPath> fast_paths;
};

// Never destroyed: XLA's threads can outlive static destructors.
auto& targets = *new std::map<std::string, Target, std::less<>>;

}  // namespace

void Add(std::string_view name, nanobind::handle runner) {
  targets[std::string(name)] = {runner, {}};
}

void Remove(std::string_view name) { targets.erase(std::string(name)); }

Entry Find(std::string_view name, Queue queue) {
  auto found = targets.find(name);
  if (found == targets.end()) return {};
  const Target& target = found->second;
  auto path = target.fast_paths.find(queue);
  return {target.runner, path == target.fast_paths.end() ? FastPath{} : path->second};
}

void SetFastPath(std::string_view name, nanobind::handle runner, Queue queue, FastPath path) {
  auto found = targets.find(name);
  if (found != targets.end() && found->second.runner.is(runner)) {
    found->second.fast_paths[queue] = path;
  }
}

void ClearFastPaths() {
  for (auto& [name, target] : targets) target.fast_paths.clear();
}

}  // namespace torch2jax::registry
