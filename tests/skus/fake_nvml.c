/* A stand-in for libnvidia-ml.so.1.
 *
 * FAKE_GPUS:  "name|major|minor|mig;..."  GPU i has the UUID GPU-i. With mig set it has one slice, MIG-slice-i.
 *             A GPU with "exclusive" in its name is in exclusive-process mode.
 * FAKE_ERROR: "function:code" or "function:code:gpu" makes that call fail.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { int index, slice, major, minor, mig; char name[96]; } Gpu;
static Gpu gpus[128], slices[128];
static int count;

static int failure(const char *function, const Gpu *gpu) {
    char name[64];
    int code, index = -1;
    const char *spec = getenv("FAKE_ERROR");
    if (!spec || sscanf(spec, "%63[^:]:%d:%d", name, &code, &index) < 2 || strcmp(name, function)) return 0;
    return index < 0 || (gpu && gpu->index == index) ? code : 0;
}
#define MAY_FAIL(gpu) do { int code = failure(__func__, gpu); if (code) return code; } while (0)

int nvmlInitWithFlags(unsigned flags) {
    MAY_FAIL(NULL);
    const char *rest = getenv("FAKE_GPUS");
    for (count = 0; rest && *rest; count++) {
        Gpu *gpu = &gpus[count];
        int used = 0;
        sscanf(rest, "%95[^|]|%d|%d|%d;%n", gpu->name, &gpu->major, &gpu->minor, &gpu->mig, &used);
        gpu->index = count;
        slices[count] = *gpu;
        slices[count].slice = 1;
        rest += used;
    }
    return 0;
}
int nvmlShutdown(void) { MAY_FAIL(NULL); return 0; }
const char *nvmlErrorString(int code) { return "fake error"; }
int nvmlDeviceGetCount_v2(unsigned *out) { MAY_FAIL(NULL); *out = count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned i, Gpu **out) { MAY_FAIL(&gpus[i]); *out = &gpus[i]; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, Gpu **out) {
    int i;
    MAY_FAIL(NULL);
    if (sscanf(uuid, "GPU-%d", &i) == 1 && i < count) { *out = &gpus[i]; return 0; }
    if (sscanf(uuid, "MIG-slice-%d", &i) == 1 && i < count && gpus[i].mig) { *out = &slices[i]; return 0; }
    return 6;
}
int nvmlDeviceGetName(Gpu *gpu, char *out, unsigned size) { MAY_FAIL(gpu); snprintf(out, size, "%s", gpu->name); return 0; }
int nvmlDeviceGetUUID(Gpu *gpu, char *out, unsigned size) {
    MAY_FAIL(gpu);
    snprintf(out, size, gpu->slice ? "MIG-slice-%d" : "GPU-%d", gpu->index);
    return 0;
}
int nvmlDeviceGetCudaComputeCapability(Gpu *gpu, int *major, int *minor) {
    MAY_FAIL(gpu);
    *major = gpu->major;
    *minor = gpu->minor;
    return gpu->major && !gpu->slice ? 0 : 3;
}
int nvmlDeviceGetComputeMode(Gpu *gpu, int *mode) { MAY_FAIL(gpu); *mode = strstr(gpu->name, "exclusive") ? 3 : 0; return 0; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { MAY_FAIL(NULL); snprintf(out, size, "580.126.09"); return 0; }
#ifndef OLD_DRIVER
int nvmlDeviceGetMigMode(Gpu *gpu, unsigned *now, unsigned *pending) {
    MAY_FAIL(gpu);
    *now = *pending = gpu->mig;
    return gpu->mig ? 0 : 3;
}
int nvmlDeviceIsMigDeviceHandle(Gpu *gpu, unsigned *out) { *out = gpu->slice; return 0; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Gpu *gpu, Gpu **out) { MAY_FAIL(gpu); *out = &gpus[gpu->index]; return 0; }
#endif
