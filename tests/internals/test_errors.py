"""The texts are those that MXNet 1.9.1's source and its libraries compose."""

import mxnet as mx
import pytest

from autofit.internals.errors import reports_no_memory

CUDA_CALL = "Check failed: e == cudaSuccess || e == cudaErrorCudartUnloading: CUDA: "
ADVICE = " with workspace size of 1073741824 bytes, please consider reducing batch/model size"


@pytest.mark.parametrize(
    "text",
    [
        "Failed to allocate CPU Memory",
        "Check failed: ret == 0 (12 vs. 0) : AlignedMallocPitch failed",
        "Check failed: ret == 0 (12 vs. 0) : Allocation failed",
        "Failed to map shared memory. mmap failed with error Cannot allocate memory",
        "std::bad_alloc",
        "could not create a primitive",
        "could not execute a primitive",
        "could not create a memory object",
        "can't alloc",
        "cudaMalloc retry failed: out of memory",
        "Memory allocation failed out of memory",
        "CUDA: out of memory",
        CUDA_CALL + "out of memory",
        "CUDA Driver: out of memory",
        "Check failed: err == cudaSuccess (2 vs. 0) : Name: MapPlanKernel ErrStr:out of memory",
        "Check failed: error == cudaSuccess (2 vs. 0) :  out of memory",
        "Check failed: cuda_status == cudaSuccess (2 vs. 0) : cuda memcpy label error",
        "Check failed: e == CUDNN_STATUS_SUCCESS (2 vs. 0) : cuDNN: CUDNN_STATUS_ALLOC_FAILED",
        "Check failed: e == CUBLAS_STATUS_SUCCESS (3 vs. 0) : cuBLAS: CUBLAS_STATUS_ALLOC_FAILED",
        "Check failed: err == CUBLAS_STATUS_SUCCESS (3 vs. 0) : Create cublas handle failed",
        "Check failed: e == CUSOLVER_STATUS_SUCCESS (2 vs. 0) : cuSolver: CUSOLVER_STATUS_ALLOC_FAILED",
        "Check failed: err == CUSOLVER_STATUS_SUCCESS (2 vs. 0) : Create cusolver handle failed",
        "Check failed: e == CURAND_STATUS_SUCCESS (102 vs. 0) : cuRAND: CURAND_STATUS_ALLOCATION_FAILED",
        "Check failed: status == CURAND_STATUS_SUCCESS (102 vs. 0) : Cannot create CURAND Generator",
        "Check failed: cufftExecC2C(plan, in_tmp, out_tmp, CUFFT_FORWARD) == CUFFT_SUCCESS (2 vs. 0) : ",
        "nvrtcCompileProgram failed with error NVRTC_ERROR_OUT_OF_MEMORY",
        "Failed to find any forward convolution algorithm. " + ADVICE,
        "Failed to find any backprop-to-filter convolution algorithm. " + ADVICE,
        "Failed to find any backprop-to-data deconvolution algorithm" + ADVICE,
    ],
)
def test_a_lack_of_memory(text):
    assert reports_no_memory(f'Traceback (most recent call last):\n  File "a.h", line 1\nMXNetError: {text}\n')


@pytest.mark.parametrize(
    "text",
    [
        "",
        "cudaMalloc failed: an illegal memory access was encountered",
        "cudaMalloc failed: out of memory",
        CUDA_CALL + "invalid device ordinal",
        "Check failed: err == cudaSuccess (209 vs. 0) : ErrStr:no kernel image is available for execution",
        "Check failed: err == cudaSuccess (702 vs. 0) : ErrStr:the launch timed out and was terminated",
        "Check failed: e == CUDNN_STATUS_SUCCESS (3 vs. 0) : cuDNN: CUDNN_STATUS_BAD_PARAM",
        "Check failed: err == CUBLAS_STATUS_SUCCESS (13 vs. 0) : Cublas: Sgemm fail",
        "Check failed: err == CUSOLVER_STATUS_SUCCESS (3 vs. 0) : Setting cusolver stream failed",
        "Check failed: status == CURAND_STATUS_SUCCESS (105 vs. 0) : CURAND Gen Normal float failed.",
        "Check failed: shape.ndim() == 0 (2 vs. 0) : ",
        "Failed to get any forward convolution algorithm. " + ADVICE,
        "could not create a primitive descriptor iterator",
        "could not create a memory descriptor",
        "could not create primitive attribute",
        "Failed to open shared memory. shm_open failed with error Too many open files",
        "Cannot Free space to a device you have not allocated",
        "Size of tensor you are trying to allocate is larger than 2^31 elements",
    ],
)
def test_a_look_alike(text):
    assert not reports_no_memory(text)


def test_an_operators_help_quoted_in_an_error():
    with pytest.raises(mx.MXNetError, match="out of memory") as caught:
        mx.sym.contrib.ModulatedDeformableConvolution(kernel=(1, 1), num_filter=1, misspelt=1)
    assert not reports_no_memory(str(caught.value))
