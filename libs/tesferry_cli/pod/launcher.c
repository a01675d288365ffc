// Starts an executor's command with its standard streams on files, in any image.
//
// A container has no redirection of its own, and an image need not have a shell or a libc, so
// this is linked statically. Usage: launcher FILE, where FILE is strings that each end in NUL:
//
//     stdin, stdout, stderr, NAME=VALUE..., "", program, argument...
//
// The command replaces this process, so signals and the exit code are its own. As in a shell,
// 127 means that the program was not found, and 126 that it could not be started.

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CANNOT_START = 126, NOT_FOUND = 127 };

// The file's strings, followed by NULL.
static char **read_strings(const char *path) {
    FILE *file = fopen(path, "re");
    if (!file) err(CANNOT_START, "%s", path);
    char **strings = NULL;
    for (size_t count = 0;; count++) {
        size_t capacity = 0;
        strings = reallocarray(strings, count + 1, sizeof *strings);
        if (!strings) err(CANNOT_START, "%s", path);
        strings[count] = NULL;
        if (getdelim(&strings[count], &capacity, '\0', file) < 0) {
            strings[count] = NULL;
            return strings;
        }
    }
}

static void redirect(int stream, const char *path, int flags) {
    int file = open(path, flags | O_CLOEXEC, 0666);
    if (file < 0 || dup2(file, stream) < 0) err(CANNOT_START, "%s", path);
}

int main(int argc, char **argv) {
    if (argc != 2) errx(CANNOT_START, "usage: launcher FILE");
    char **strings = read_strings(argv[1]);
    const char *in = strings[0], *out = strings[1], *error = strings[2];

    redirect(STDERR_FILENO, error, O_WRONLY | O_CREAT | O_TRUNC);
    redirect(STDIN_FILENO, in, O_RDONLY);
    if (strcmp(out, error) == 0) {
        dup2(STDERR_FILENO, STDOUT_FILENO);
    } else {
        redirect(STDOUT_FILENO, out, O_WRONLY | O_CREAT | O_TRUNC);
    }

    for (strings += 3; **strings; strings++) putenv(*strings);
    char **command = strings + 1;
    execvp(command[0], command);
    err(errno == ENOENT ? NOT_FOUND : CANNOT_START, "%s", command[0]);
}
