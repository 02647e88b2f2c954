/* A stand-in for NVIDIA's libnvidia-ml.so.1, after the NVML API reference. The GPU with the UUID U
 * is as the file FOLDER/U says: ECC errors, clock reasons, MHz, latest Xid, and a return code for
 * every call about it, of which -1 blocks. Without a file it is healthy. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, TIMEOUT = 10, BLOCKS = -1 };
enum { XID_EVENT = 8, UNCORRECTED = 1, VOLATILE = 0, CLOCK_SM = 1 };
typedef unsigned long long u64;
typedef struct { char path[4096]; } Device;
typedef struct { Device *device; u64 told; } Events;
typedef struct { Device *device; u64 type, data; unsigned instance, compute_instance; } Event;
typedef struct { u64 errors, reasons; unsigned clock; u64 xid; int code; } State;

static State look(Device *device) {
  State s = {0, 0, 1980, 0, SUCCESS};
  FILE *file = fopen(device->path, "r");
  if (file) {
    if (fscanf(file, "%llu %llu %u %llu %d", &s.errors, &s.reasons, &s.clock, &s.xid, &s.code) != 5) abort();
    fclose(file);
  }
  while (s.code == BLOCKS) sleep(1);
  return s;
}

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **device) {
  *device = malloc(sizeof(Device));
  snprintf((*device)->path, sizeof(Device), "%s/%s", FOLDER, uuid);
  return SUCCESS;
}

int nvmlDeviceGetTotalEccErrors(Device *device, int type, int counter, u64 *count) {
  State s = look(device);
  *count = s.errors;
  return type == UNCORRECTED && counter == VOLATILE ? s.code : INVALID_ARGUMENT;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device *device, u64 *reasons) {
  State s = look(device);
  *reasons = s.reasons;
  return s.code;
}

int nvmlDeviceGetClockInfo(Device *device, int type, unsigned *clock) {
  State s = look(device);
  *clock = s.clock;
  return type == CLOCK_SM ? s.code : INVALID_ARGUMENT;
}

int nvmlDeviceGetMaxClockInfo(Device *device, int type, unsigned *clock) {
  *clock = 1980;
  return look(device).code;
}

int nvmlEventSetCreate(Events **events) {
  *events = calloc(1, sizeof(Events));
  return SUCCESS;
}

int nvmlEventSetFree(Events *events) {
  free(events);
  return SUCCESS;
}

/* Events from before this call are not delivered. */
int nvmlDeviceRegisterEvents(Device *device, u64 types, Events *events) {
  State s = look(device);
  if (s.code == SUCCESS && types & XID_EVENT) *events = (Events){device, s.xid};
  return s.code;
}

int nvmlEventSetWait_v2(Events *events, Event *event, unsigned milliseconds) {
  for (unsigned waited = 0; events->device && waited <= milliseconds; waited += 50) {
    State s = look(events->device);
    if (s.xid != events->told) {
      *event = (Event){events->device, XID_EVENT, events->told = s.xid, -1, -1};
      return SUCCESS;
    }
    usleep(50000);
  }
  return TIMEOUT;
}
