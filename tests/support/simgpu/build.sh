#!/usr/bin/env bash
# build.sh MXNET OUT: MXNET is the package folder of mxnet-cu112 1.9.1. Builds the simulated card into OUT.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd) mxnet=$(realpath "$1")
mkdir -p "$2" && cd "$2"

gcc -O2 -fPIC -fexceptions -w -r "$here"/{cuda,cudnn,rnn,clock}.c -o cuda.o
nm -D --undefined-only "$mxnet/libmxnet.so" | awk '{print $2}' | grep -E '^_*(cu[A-Za-z]|nccl|nv)' | sort > wanted
nm --defined-only cuda.o | awk '{print $3}' | sort > written
cut -d@ -f1 wanted | sort | comm -23 - written | sed 's/.*/int &(void) { return 0; }/' > rest.c
awk -F@ 'NF > 1 { names[$NF] = names[$NF] $1 "; " } END { for (v in names) print v " { global: " names[v] "};" }' wanted > versions
gcc -shared -fPIC -w cuda.o rest.c -Wl,--version-script=versions,-soname,libsimgpu.so -ldl -lm -o libsimgpu.so
for name in $(readelf -d "$mxnet/libmxnet.so" | grep -oE 'lib(cu|nccl|nv)[^]]*') libnvidia-ml.so.1; do ln -sf libsimgpu.so "$name"; done

g++ -std=c++17 -O2 -shared -fPIC -w -D_GLIBCXX_USE_CXX11_ABI=0 -DMSHADOW_USE_CUDA=0 -DMSHADOW_USE_MKL=0 -DMSHADOW_USE_CBLAS=0 \
  -DMSHADOW_USE_F16C=0 -DDMLC_LOG_STACK_TRACE=0 -I"$mxnet/include" "$here/twin.cc" -Wl,-Bsymbolic,--no-as-needed,--allow-shlib-undefined \
  -Wl,-rpath-link,. "$mxnet/libmxnet.so" libsimgpu.so -o libsimgpu_twin.so
