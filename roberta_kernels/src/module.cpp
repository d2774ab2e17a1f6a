// The kernels of one instruction set, as a Python module.
#include "inference.h"
#if TRAINS
#include "training.h"
#endif

NB_MODULE(MODULE_NAME, module) {
    nb::set_leak_warnings(false);  // A model that lives as long as its process is no leak.
    module.attr("HAS_VNNI") = bool(HAS_VNNI);
    module.attr("TRAINS") = bool(TRAINS);
    module.def("end_threads", [] { omp_pause_resource_all(omp_pause_soft); });
    BUILD_NAME::add_inference(module);
#if TRAINS
    add_training(module);
#endif
}
