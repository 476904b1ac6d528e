/* The thread behind a UCX worker. It sleeps on the worker's descriptor instead of spinning. */
#include "ucx.h"

#include <poll.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* An idle client ignores its descriptor, so that a caller's small read does not wake it. UCX's
   keep-alives still want some progress. */
#define IDLE_MS 1000
/* While a TCP connection waits for its peer's greeting, UCX asks to hear that the socket is
   writable, which it always is. If that peer is frozen, only naps keep us from spinning. */
#define FUTILE_WAKES 16
#define NAP_MS 4

void driver_lock(driver_t *driver)
{
    atomic_fetch_add(&driver->lock_waiters, 1);
    pthread_mutex_lock(&driver->lock);
    atomic_fetch_sub(&driver->lock_waiters, 1);
}

void driver_unlock(driver_t *driver) { pthread_mutex_unlock(&driver->lock); }

void driver_wake(driver_t *driver) { eventfd_write(driver->wake_fd, 1); }

void ucx_sleep(int worker_fd, int wake_fd, int timeout_ms, int *futile_wakes)
{
    struct pollfd events[] = {{wake_fd, POLLIN, 0}, {worker_fd, POLLIN, 0}};
    if (*futile_wakes > FUTILE_WAKES)
        poll(events, 1, NAP_MS);
    poll(events, 2, timeout_ms);
    *futile_wakes = events[1].revents ? lesser(*futile_wakes, FUTILE_WAKES) + 1 : 0;
    eventfd_t ignored;
    if (events[0].revents)
        eventfd_read(wake_fd, &ignored);
}

static void *drive(void *argument)
{
    driver_t *driver = argument;
    for (int futile_wakes = 0;;) {
        while (driver->lock_waiters) /* a mutex is not fair, and this loop would always win it */
            sched_yield();
        pthread_mutex_lock(&driver->lock);
        if (!driver->running)
            break;
        bool expecting = driver->pump && driver->pump(driver);
        bool progressed = ucx.ucp_worker_progress(driver->worker);
        int64_t now = now_ns();
        if (progressed && expecting)
            driver->poll_until = now + PATIENCE_NS;
        bool lingering = driver->must_poll || ((expecting || !driver->pump) && now < driver->poll_until);
        bool may_sleep = !progressed && !lingering && ucx.ucp_worker_arm(driver->worker) == UCS_OK;
        /* Callbacks can run in a progress that reports no event. */
        if (may_sleep && driver->pump && driver->pump(driver) != expecting)
            may_sleep = false;
        pthread_mutex_unlock(&driver->lock);
        bool listens = expecting || !driver->pump;
        if (may_sleep)
            ucx_sleep(listens ? driver->worker_fd : -1, driver->wake_fd, expecting ? TICK_MS : IDLE_MS,
                      &futile_wakes);
        else if (progressed)
            futile_wakes = 0;
        else
            sched_yield();
    }
    pthread_mutex_unlock(&driver->lock);
    return NULL;
}

bool driver_start(driver_t *driver, lane_t *lane, int rail, ucp_am_recv_callback_t on_request, fault_t *fault)
{
    driver->lane = lane;
    driver->rail = rail;
    driver->wake_fd = -1;
    if (!ucx_worker(lane->contexts[rail], MESSAGE_REQUEST, on_request, driver, &driver->worker,
                    &driver->worker_fd, fault) ||
        !ucx_check(ucx.ucp_worker_get_address(driver->worker, &driver->address, &driver->address_bytes),
                   "tell its address", fault))
        return false;
    driver->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    driver->running = true;
    if (driver->wake_fd >= 0 && start_thread(&driver->thread, "kvfabric-ucx", drive, driver))
        return true;
    driver->running = false;
    return fail(fault, FAILED, "cannot start a thread for UCX");
}

void driver_stop(driver_t *driver)
{
    if (!driver->worker)
        return;
    driver_lock(driver);
    bool was_running = driver->running;
    driver->running = false;
    driver_unlock(driver);
    if (was_running) {
        driver_wake(driver);
        pthread_join(driver->thread, NULL);
    }
    /* Closing an endpoint by force queues a flush behind its gets, and does not wait for it. UCX
       aborts if it destroys a worker whose cma queue still holds one. */
    for (bool busy = driver->pump; busy;)
        busy = ucx.ucp_worker_progress(driver->worker);
    if (driver->wake_fd >= 0)
        close(driver->wake_fd);
    if (driver->address)
        ucx.ucp_worker_release_address(driver->worker, driver->address);
    ucx.ucp_worker_destroy(driver->worker);
    driver->worker = NULL;
    driver->address = NULL;
}
