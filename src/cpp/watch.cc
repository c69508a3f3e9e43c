#include "watch.h"

namespace torch2jax::watch {
namespace {

namespace nb = nanobind;

nb::object Call(PyObject* pair) {
  PyObject* result =
      PyObject_CallFunctionObjArgs(PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1), nullptr);
  if (result != nullptr) return nb::steal(result);
  PyErr_Clear();  // A variable or a slot that has no value.
  return nb::none();
}

bool DictHolds(PyObject* dict, PyObject* entries) {
  Py_ssize_t count = NB_TUPLE_GET_SIZE(entries);
  if (2 * NB_DICT_GET_SIZE(dict) != count) return false;
  PyObject *key, *value;
  for (Py_ssize_t position = 0, i = 0; i < count; i += 2) {
    PyDict_Next(dict, &position, &key, &value);
    if (key != NB_TUPLE_GET_ITEM(entries, i) || value != NB_TUPLE_GET_ITEM(entries, i + 1))
      return false;
  }
  return true;
}

bool ListHolds(PyObject* list, PyObject* items) {
  Py_ssize_t size = PyList_Size(list);
  if (size != PyTuple_Size(items)) return false;
  for (Py_ssize_t i = 0; i < size; ++i) {
    if (PyList_GetItem(list, i) != PyTuple_GetItem(items, i)) return false;
  }
  return true;
}

// A length is a new object each time that it is asked for.
bool Same(nb::handle a, nb::handle b) {
  return a.is(b) || (PyLong_CheckExact(a.ptr()) && PyLong_CheckExact(b.ptr()) && a.equal(b));
}

}  // namespace

nb::tuple Read(nb::tuple probes) {
  nb::list readings;
  for (nb::handle probe : probes) {
    if (PyTuple_CheckExact(probe.ptr())) {
      readings.append(Call(probe.ptr()));
    } else if (PyList_Check(probe.ptr())) {
      readings.append(nb::steal(PyList_AsTuple(probe.ptr())));
    } else {
      nb::list entries;
      for (auto [key, value] : nb::borrow<nb::dict>(probe)) {
        entries.append(key);
        entries.append(value);
      }
      readings.append(nb::tuple(entries));
    }
  }
  return nb::tuple(readings);
}

bool Unchanged(nb::handle probes, nb::handle readings) {
  for (Py_ssize_t i = 0, count = PyTuple_Size(probes.ptr()); i < count; ++i) {
    PyObject* probe = NB_TUPLE_GET_ITEM(probes.ptr(), i);
    PyObject* reading = NB_TUPLE_GET_ITEM(readings.ptr(), i);
    bool same = PyTuple_CheckExact(probe) ? Same(Call(probe), reading)
                : PyList_Check(probe)     ? ListHolds(probe, reading)
                                          : DictHolds(probe, reading);
    if (!same) return false;
  }
  return true;
}

}  // namespace torch2jax::watch
