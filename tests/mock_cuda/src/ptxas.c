// Stands in for ptxas and nvlink: the "binary" is the PTX itself, with one NUL at its end.
// XLA starts it for every program that it compiles, and a shell script would take a quarter of
// that.
#include <stdio.h>
#include <string.h>

int main(int argc, char** argv) {
  FILE* output = NULL;
  for (int i = 1; i < argc; ++i) {
    if (strcmp(argv[i], "--version") == 0) {
      puts("Cuda compilation tools, release 13.0, V13.0.88");
      return 0;
    }
    if (strcmp(argv[i - 1], "-o") == 0) output = fopen(argv[i], "w");
  }
  if (!output) return 1;
  for (int i = 1; i < argc; ++i) {
    if (argv[i][0] == '-' || strcmp(argv[i - 1], "-o") == 0) continue;
    FILE* input = fopen(argv[i], "r");
    if (!input) continue;  // The value of an option, and not a file.
    for (int c; (c = getc(input)) != EOF;) {
      if (c != '\0') putc(c, output);
    }
    fclose(input);
  }
  putc('\0', output);
  return fclose(output) != 0;
}
