/* Kills its program at its fsync number KILL_AT_SYNC. keywell syncs before and after each rename. */
#include <signal.h>
#include <stdlib.h>

int fsync(int descriptor) {
  static int calls;
  (void)descriptor;
  return ++calls == atoi(getenv("KILL_AT_SYNC")) ? raise(SIGKILL) : 0;
}
