// The call of a model whose arrays are small. In Python these steps take longer than a tiny model does.
#define Py_LIMITED_API 0x030B0000
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <Python.h>
#include <numpy/arrayobject.h>
#include <stdint.h>
#include <string.h>

// The arguments of `call`. All but the last are bound once, by `direct.Kernels.invoker`.
enum { RUN, RECORD, FINISH, INPUTS, OUTPUTS, ARRAYS, ARGUMENT_COUNT };

static int is_like(PyObject *x, PyArrayObject *model) {
  PyArrayObject *array = (PyArrayObject *)x;
  return PyArray_CheckExact(x) && PyArray_SAMESHAPE(array, model) &&
         PyArray_EquivTypes(PyArray_DESCR(array), PyArray_DESCR(model));
}

static PyObject *are_like(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "are_like takes two tuples");
  Py_ssize_t size = PyTuple_Size(arguments[0]);
  int result = size == PyTuple_Size(arguments[1]);
  for (Py_ssize_t i = 0; result && i < size; i++)
    result = is_like(PyTuple_GetItem(arguments[1], i), (PyArrayObject *)PyTuple_GetItem(arguments[0], i));
  return PyErr_Occurred() ? NULL : PyBool_FromLong(result);
}

static int copy_in(PyObject *buffers, PyObject *arrays) {
  for (Py_ssize_t i = 0, size = PyTuple_Size(buffers); i < size; i++) {
    PyArrayObject *buffer = (PyArrayObject *)PyTuple_GetItem(buffers, i);
    PyObject *x = PySequence_GetItem(arrays, i);
    if (!x) return -1;
    int status = 0;
    if (is_like(x, buffer) && PyArray_IS_C_CONTIGUOUS((PyArrayObject *)x))
      memcpy(PyArray_DATA(buffer), PyArray_DATA((PyArrayObject *)x), PyArray_NBYTES(buffer));
    else
      status = PyArray_CopyObject(buffer, x);
    Py_DECREF(x);
    if (status < 0) return -1;
  }
  return 0;
}

// `run` is the module's own function, as an address, or a callable that wakes the helper threads first.
static int run_to_the_end(PyObject *run, PyObject *record, PyObject *finish) {
  long long status;
  if (PyLong_Check(run)) {
    int64_t (*function)(void *) = (int64_t (*)(void *))PyLong_AsVoidPtr(run);
    void *words = PyLong_AsVoidPtr(record);
    Py_BEGIN_ALLOW_THREADS status = function(words);
    Py_END_ALLOW_THREADS
  } else {
    PyObject *answer = PyObject_CallNoArgs(run);
    if (!answer) return -1;
    status = PyLong_AsLongLong(answer);
    Py_DECREF(answer);
  }
  if (!status) return 0;
  PyObject *nothing = PyObject_CallFunction(finish, "L", status);
  Py_XDECREF(nothing);
  return nothing ? 0 : -1;
}

static PyObject *copy_of(PyObject *x) {
  PyArrayObject *buffer = (PyArrayObject *)x, *copy = (PyArrayObject *)PyArray_NewLikeArray(buffer, NPY_CORDER, NULL, 0);
  if (copy) memcpy(PyArray_DATA(copy), PyArray_DATA(buffer), PyArray_NBYTES(buffer));
  return (PyObject *)copy;
}

static PyObject *copy_out(PyObject *buffers) {
  Py_ssize_t size = PyTuple_Size(buffers);
  if (size == 1) return copy_of(PyTuple_GetItem(buffers, 0));
  PyObject *results = PyTuple_New(size);
  for (Py_ssize_t i = 0; results && i < size; i++) {
    PyObject *copy = copy_of(PyTuple_GetItem(buffers, i));
    if (!copy || PyTuple_SetItem(results, i, copy) < 0) Py_CLEAR(results);
  }
  return results;
}

static PyObject *call(PyObject *module, PyObject *const *arguments, Py_ssize_t count) {
  if (count != ARGUMENT_COUNT) return PyErr_Format(PyExc_TypeError, "call takes %d arguments", ARGUMENT_COUNT);
  if (copy_in(arguments[INPUTS], arguments[ARRAYS]) < 0) return NULL;
  if (run_to_the_end(arguments[RUN], arguments[RECORD], arguments[FINISH]) < 0) return NULL;
  return copy_out(arguments[OUTPUTS]);
}

static PyMethodDef functions[] = {
    {"are_like", (PyCFunction)(void (*)(void))are_like, METH_FASTCALL, NULL},
    {"call", (PyCFunction)(void (*)(void))call, METH_FASTCALL, NULL},
    {NULL},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_small_calls", .m_methods = functions};

PyMODINIT_FUNC PyInit__small_calls(void) { return PyArray_ImportNumPyAPI() < 0 ? NULL : PyModule_Create(&definition); }
