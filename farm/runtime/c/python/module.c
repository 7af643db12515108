/* farm.runtime._native: the C runtime as a Python module, which ../../_native.pyi describes.
 *
 * It is one translation unit with farm.c, and adds what only Python's callers need: the simulator, copies of tensors
 * that kernels cannot use where they lie, and XLA's handler. Each part uses only those before it. A function that takes
 * or returns a PyObject needs the GIL, and any other runs without it unless its comment says otherwise. */
#include "../farm.c"

#include "stable_abi.h"
#include "objects.c"
#include "buffers.c"
#include "libraries.c"
#include "simulator.c"
#include "kernels.c"
#include "storage.c"
#include "hooks.c"
#include "calls.c"
#include "shapes.c"
#include "gpus.c"
#include "launches.c"
#include "xla_ffi.c"

static PyMethodDef kernel_methods[] = {
    {"call", kernel_call, METH_FASTCALL, NULL},
    {"run", kernel_run, METH_VARARGS, NULL},
    {"load", kernel_load, METH_VARARGS, NULL},
    {"launch", kernel_launch, METH_VARARGS, NULL},
    {"last_call", kernel_last_call, METH_NOARGS, NULL},
    {"result_shapes", kernel_result_shapes, METH_VARARGS, NULL},
    {"offer_to_xla", kernel_offer_to_xla, METH_VARARGS, NULL},
    {0},
};
static PyType_Slot kernel_slots[] = {
    {Py_tp_new, kernel_new}, {Py_tp_dealloc, kernel_dealloc}, {Py_tp_methods, kernel_methods}, {0},
};
static PyType_Spec kernel_spec = {"farm.runtime._native.Kernel", sizeof(Kernel), 0, 0, kernel_slots};

static PyMethodDef functions[] = {
    {"load_library", load_library, METH_VARARGS, NULL},
    {"map_weight", map_weight_file, METH_VARARGS, NULL},
    {"simulate", simulate_alone, METH_VARARGS, NULL},
    {"transfer", transfer_for_callback, METH_VARARGS, NULL},
    {"release_memory", release_memory, METH_VARARGS, NULL},
    {"stop_unloading", stop_unloading, METH_NOARGS, NULL},
    {"current_gpu", gpu_current, METH_VARARGS, NULL},
    {"open_gpu", gpu_open, METH_VARARGS, NULL},
    {"enter", gpu_enter, METH_VARARGS, NULL},
    {"leave", gpu_leave, METH_VARARGS, NULL},
    {"is_capturing", gpu_is_capturing, METH_VARARGS, NULL},
    {"record", gpu_record, METH_VARARGS, NULL},
    {"is_done", gpu_is_done, METH_VARARGS, NULL},
    {"follow", gpu_follow, METH_VARARGS, NULL},
    {"upload", gpu_upload, METH_VARARGS, NULL},
    {"download", gpu_download, METH_VARARGS, NULL},
    {"xla_handler", xla_handler, METH_VARARGS, NULL},
    {0},
};
static PyModuleDef definition = {.base.header.references = 1, .name = "farm.runtime._native", .size = -1,
                                 .methods = functions};

__attribute__((visibility("default"))) PyObject *PyInit__native(void) {
  if (import_names()) return NULL;
  PyObject *module = PyModule_Create2(&definition, PYTHON_ABI_VERSION), *kernel_type = NULL;
  int has_failed = !module || !(buffer_type = PyType_FromSpec(&buffer_spec)) ||
                   !(kernel_type = PyType_FromSpec(&kernel_spec)) ||
                   PyModule_AddObjectRef(module, "Buffer", buffer_type) ||
                   PyModule_AddObjectRef(module, "Kernel", kernel_type) ||
                   PyModule_AddObjectRef(module, "TooLarge", names.too_large) ||
                   PyModule_AddIntConstant(module, "CUDA", FARM_CUDA) ||
                   PyModule_AddIntConstant(module, "HIP", FARM_HIP);
  Py_DecRef(kernel_type);
  if (!has_failed) return module;
  Py_DecRef(module);
  return NULL;
}
