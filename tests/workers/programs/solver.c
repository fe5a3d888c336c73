/* Stands for a user's MPI solver. Each rank prints a line; given "crash", the last one dies.
   It declares its few calls itself, so that it builds against a library that has no headers. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifdef OPEN_MPI
extern char ompi_mpi_comm_world[];
typedef void *Comm;
#define WORLD ompi_mpi_comm_world
#else
typedef int Comm;
#define WORLD 0x44000000
#endif

int MPI_Init(int *, char ***), MPI_Finalize(void), MPI_Barrier(Comm);
int MPI_Comm_rank(Comm, int *), MPI_Comm_size(Comm, int *);

int main(int argc, char **argv) {
    int rank, size;
    char host[256];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    gethostname(host, sizeof host);
    if (argc > 1 && strcmp(argv[1], "crash") == 0 && rank == size - 1)
        raise(SIGKILL);
    if (argc > 1 && strcmp(argv[1], "linger") == 0)
        sleep(600);
    MPI_Barrier(WORLD);
    printf("rank %d of %d on %s\n", rank, size, host);
    return MPI_Finalize();
}
