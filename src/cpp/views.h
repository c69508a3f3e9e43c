// Tensors over a call's inputs, kept for the next call, whose buffers are often the same ones.
// Making and freeing a tensor costs four times as much as proving that one is as good as new.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "frame.h"

namespace torch2jax {

// Between calls these tensors point at memory that may have been freed. So one is kept only if
// nothing else can reach it or its storage, and it is hidden from the garbage collector.
class Views {
 public:
  Views() = default;
  Views(Views&&) = default;
  Views& operator=(Views&&) = default;

  // `storage_of(tensor)` gives a value for `storage_users`. None for it turns the reuse off.
  static void SetHooks(nb::handle storage_of, nb::handle storage_users, nb::handle weak_references);

  // The fast path: calls `function(inputs)`, stores its list of outputs and returns null. A bare
  // function is the user's own, which takes `*inputs` and returns one tensor. If the function wrote
  // to an input, or an output is not just what XLA expects, this returns (inputs, what the function
  // returned) for the runner to go on from. The function's exception is thrown.
  nb::object Call(Frame& frame, nb::handle function, bool is_bare);

 private:
  // The frame's inputs. The frame goes on with the ledger that counts their loans.
  nb::tuple Lend(Frame& frame);

  // After a call that wrote to no input. Drops each tensor that the call kept or marked, and
  // returns whether the rest hold all the open loans. If so, it takes the ledger back.
  bool Recall(Frame& frame);

  class View {
   public:
    View() = default;
    View(const View&) = delete;
    ~View() { Reset(); }

    nb::handle tensor() const { return tensor_; }
    void Reset(nb::object tensor = {});
    bool Keep(const Loan& loan, dl::Device device);

   private:
    nb::object tensor_, storage_;
  };

  std::vector<View> views_;
  Ledger::Owner ledger_;
};

}  // namespace torch2jax
