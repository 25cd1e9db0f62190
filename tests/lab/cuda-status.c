/* Prints what NVIDIA's real cuInit returns: 805 if it reached an MPS daemon, whose server then found no GPU, and
 * 100 if it reached none. */
#include <dlfcn.h>
#include <stdio.h>

int main(void)
{
	void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
	if (!cuda)
		return fprintf(stderr, "%s\n", dlerror()), 2;
	int (*init)(unsigned) = dlsym(cuda, "cuInit");
	printf("%d\n", init(0));
}
