// transfer.cu with a table for a few transfers. A launch copies all of a kernel's parameters, used or not, and the long
// table's 2 KiB add about half a microsecond to a small call.
#define WORDS 29
#include "transfer.cu"
