/* The example driver, with a slot that fails while an environment variable holds a status. */

#define opdock_plugin example_plugin
#include "../../examples/c/driver.c"
#undef opdock_plugin

static OpdockStatus status_in(const char *variable, OpdockCall *call) {
    const char *status = getenv(variable);
    return status ? refuse(call, (OpdockStatus)atoi(status), variable) : OPDOCK_STATUS_OK;
}

static OpdockStatus failing_kernel(OpdockDevice device, size_t kernel,
                                   const OpdockKernelOperands *operands, OpdockCall *call) {
    const OpdockStatus status = status_in("FAIL_KERNEL", call);
    return status == OPDOCK_STATUS_OK ? run_kernel(device, kernel, operands, call) : status;
}

static OpdockStatus failing_wait(OpdockDevice device, OpdockCall *call) {
    (void)device;
    return status_in("FAIL_WAIT", call);
}

__attribute__((visibility("default"))) const OpdockPlugin *
opdock_plugin(const OpdockServices *services) {
    static OpdockPlugin plugin;
    plugin = *example_plugin(services);
    plugin.name = NAME;
    plugin.run_kernel = failing_kernel;
    plugin.synchronize = failing_wait;
    return &plugin;
}
