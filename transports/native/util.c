#include "base.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <time.h>

int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * (int64_t)1000000000 + now.tv_nsec;
}

bool fail(fault_t *fault, outcome_t outcome, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fault->outcome = outcome;
    vsnprintf(fault->text, sizeof fault->text, format, arguments);
    va_end(arguments);
    return false;
}

bool start_thread(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    /* A signal sent to the process must wake the application's thread, not one of ours. */
    sigset_t blocked, before;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    bool started = pthread_create(thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (started)
        pthread_setname_np(*thread, name);
    return started;
}
