/* What model.c needs from the operating system. It is declared here, without system headers, so
   that the library builds for a platform whose SDK is not installed. */
#include <stddef.h>
#include <stdint.h>

void *malloc(size_t);
void *calloc(size_t, size_t);
void free(void *);
char *getenv(const char *);
void *memcpy(void *, const void *, size_t);
int strcmp(const char *, const char *);

typedef union {
    void *handle;
    int64_t storage[8]; /* larger than any sem_t */
} Semaphore;
typedef void *Thread;
typedef void *ThreadFunction(void *);

#ifdef _WIN32
void *CreateSemaphoreA(void *, long, long, const char *);
int ReleaseSemaphore(void *, long, long *);
unsigned WaitForSingleObject(void *, unsigned);
int CloseHandle(void *);
void *CreateThread(void *, size_t, ThreadFunction *, void *, unsigned, unsigned *);
int GetModuleHandleExA(unsigned, const void *, void **);
unsigned GetActiveProcessorCount(unsigned short);
unsigned GetCurrentProcessId(void);
int SwitchToThread(void);

static int create_semaphore(Semaphore *sem) {
    return !!(sem->handle = CreateSemaphoreA(0, 0, 1, 0));
}
static void acquire_semaphore(Semaphore *sem, int blocking) {
    WaitForSingleObject(sem->handle, ~0u /* INFINITE */);
}
static void release_semaphore(Semaphore *sem) { ReleaseSemaphore(sem->handle, 1, 0); }
static void destroy_semaphore(Semaphore *sem) { CloseHandle(sem->handle); }
static int count_cpus(void) { return GetActiveProcessorCount(0xffff /* ALL_PROCESSOR_GROUPS */); }
static void yield_thread(void) { SwitchToThread(); }
static int get_process_id(void) { return GetCurrentProcessId(); }

static int start_thread(Thread *thread, ThreadFunction *function, void *argument) {
    /* Joining a thread while a DLL unloads would deadlock, so the DLL stays loaded. */
    void *module;
    GetModuleHandleExA(1 /* PIN */ | 4 /* FROM_ADDRESS */, (const void *)function, &module);
    return !!(*thread = CreateThread(0, 0, function, argument, 0, 0));
}

static void join_thread(Thread thread) {
    WaitForSingleObject(thread, ~0u);
    CloseHandle(thread);
}
#else
int pthread_create(Thread *, const void *, ThreadFunction *, void *);
int pthread_join(Thread, void **);
int sched_yield(void);
int getpid(void);

static int start_thread(Thread *thread, ThreadFunction *function, void *argument) {
    return !pthread_create(thread, 0, function, argument);
}
static void join_thread(Thread thread) { pthread_join(thread, 0); }
static void yield_thread(void) { sched_yield(); }
static int get_process_id(void) { return getpid(); }
#endif

#ifdef __APPLE__
/* Mach semaphores: Darwin has no sem_init, and libdispatch does not survive a fork. */
extern unsigned mach_task_self_;
int semaphore_create(unsigned, unsigned *, int, int);
int semaphore_wait(unsigned);
int semaphore_signal(unsigned);
int semaphore_destroy(unsigned, unsigned);
long sysconf(int);
int sysctlbyname(const char *, void *, size_t *, void *, size_t);

static int create_semaphore(Semaphore *sem) {
    unsigned port = 0;
    int status = semaphore_create(mach_task_self_, &port, 0 /* SYNC_POLICY_FIFO */, 0);
    sem->storage[0] = port;
    return !status;
}
static void acquire_semaphore(Semaphore *sem, int blocking) {
    while (semaphore_wait(sem->storage[0])) continue; /* interrupted by a signal */
}
static void release_semaphore(Semaphore *sem) { semaphore_signal(sem->storage[0]); }
static void destroy_semaphore(Semaphore *sem) {
    semaphore_destroy(mach_task_self_, sem->storage[0]);
}
static int count_cpus(void) { return sysconf(58 /* _SC_NPROCESSORS_ONLN */); }
#endif

#ifdef __linux__
int sem_init(Semaphore *, int, unsigned);
int sem_wait(Semaphore *);
int sem_post(Semaphore *);
int sem_destroy(Semaphore *);
int get_nprocs(void);
unsigned long getauxval(unsigned long);
int madvise(void *, size_t, int);

static int create_semaphore(Semaphore *sem) { return !sem_init(sem, 0, 0); }
static void acquire_semaphore(Semaphore *sem, int blocking) {
    while (sem_wait(sem)) continue; /* interrupted by a signal */
}
static void release_semaphore(Semaphore *sem) { sem_post(sem); }
static void destroy_semaphore(Semaphore *sem) { sem_destroy(sem); }
static int count_cpus(void) { return get_nprocs(); }
#endif
