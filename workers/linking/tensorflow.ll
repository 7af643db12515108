; Runs a host program on the callbacks of TensorFlow's tf_framework_c_interface.h. The entry that
; tensorflow_interface.py writes calls @run, which turns TensorFlow's descriptors into FarmTensors and back.
; Everything here is internal, so that what a kernel does not use is dropped, with its imports.
; compiler/host/support.py explains the placeholders. tensorflow_interface.py defines %Kernel.

; A tensor of TensorFlow's is a rank, and a pointer to its descriptor, whose fields are each a word:
; { allocated, aligned, offset, sizes[], strides[] }. The offset and the strides count elements.
%Unranked = type { i64, ptr }
; The callbacks' context holds TensorFlow's context, and the device code.
%Run = type { ptr, ptr }

declare ptr @_mlir_ciface_tf_alloc(ptr, i64, i64, i32, i32, ptr)
declare void @_mlir_ciface_tf_dealloc(ptr, ptr)
declare void @_mlir_ciface_tf_report_error(ptr, i32, ptr)
declare void @_mlir_ciface_tf_launch_kernel(ptr, ptr, ptr, i64, i64, i64, i64, i64, i64, ptr)
declare void @_mlir_ciface_tf_jit_execute(ptr, ptr, ptr, i64, ptr)
declare ptr @malloc(i64)
declare ptr @memmove(ptr, ptr, i64)
declare i32 @dprintf(i32, ptr, ...)

@not_contiguous = private constant [? x i8] c"an argument is not contiguous and row-major, or has a rank of over $MAX_RANK"
@printed = private constant [? x i8] c"%s: %lld of %s at %p\0A"

define internal i64 @word(ptr %words, i64 %index) nounwind {
  %slot = getelementptr i64, ptr %words, i64 %index
  %value = load i64, ptr %slot
  ret i64 %value
}

define internal void @set_word(ptr %words, i64 %index, i64 %value) nounwind {
  %slot = getelementptr i64, ptr %words, i64 %index
  store i64 %value, ptr %slot
  ret void
}

; ---- The host program's callbacks.

; An output index of -1 asks for plain memory, which TensorFlow takes over if it becomes the result.
define internal ptr @allocate(ptr %run, i64 %bytes) nounwind {
  %context = load ptr, ptr %run
  %data = call ptr @_mlir_ciface_tf_alloc(ptr %context, i64 %bytes, i64 1, i32 -1, i32 0, ptr null)
  ret ptr %data
}

define internal void @release(ptr %run, ptr %data) nounwind {
  %context = load ptr, ptr %run
  call void @_mlir_ciface_tf_dealloc(ptr %context, ptr %data)
  ret void
}

; This serves as both `copy` and `read`, on a CPU only. The link step refuses a GPU program that needs either.
define internal i32 @copy(ptr %run, ptr %to, ptr %from, i64 %bytes) nounwind {
  call ptr @memmove(ptr %to, ptr %from, i64 %bytes)
  ret i32 0
}

; TensorFlow's launch returns no status, so this reports success. Host code asks only for one-dimensional launches.
define internal i32 @launch(ptr %run, ptr %name, ptr %grid, ptr %block, ptr %arguments) nounwind {
  %both = load %Run, ptr %run
  %context = extractvalue %Run %both, 0
  %code = extractvalue %Run %both, 1
  %blocks = load i64, ptr %grid
  %threads = load i64, ptr %block
  call void @_mlir_ciface_tf_launch_kernel(ptr %context, ptr %code, ptr %name, i64 %blocks, i64 1, i64 1, i64 %threads, i64 1, i64 1, ptr %arguments)
  ret i32 0
}

; Passes an error on, as TensorFlow's INVALID_ARGUMENT (3), RESOURCE_EXHAUSTED (8) or INTERNAL (13). A tensor that is too
; large is no error yet, since the call goes on to the 64-bit variant.
define internal void @report(ptr %run, i32 %code, ptr %message) nounwind {
  %is_error = icmp ne i32 %code, $TOO_LARGE
  br i1 %is_error, label %error, label %done
error:
  %context = load ptr, ptr %run
  %is_bad_argument = icmp eq i32 %code, $BAD_ARGUMENT
  %is_no_memory = icmp eq i32 %code, $NO_MEMORY
  %otherwise = select i1 %is_no_memory, i32 8, i32 13
  %theirs = select i1 %is_bad_argument, i32 3, i32 %otherwise
  call void @_mlir_ciface_tf_report_error(ptr %context, i32 %theirs, ptr %message)
  br label %done
done:
  ret void
}

; TensorFlow has nothing that makes a custom call.
define internal i32 @refuse_call() nounwind {
  ret i32 $FAILED
}

define internal void @print(ptr %run, ptr %label, ptr %dtype, ptr %data, i64 %count) nounwind {
  call i32 (i32, ptr, ...) @dprintf(i32 2, ptr @printed, ptr %label, i64 %count, ptr %dtype, ptr %data)
  ret void
}

; ---- Descriptors.

; Fills in a FarmTensor from one of TensorFlow's. Returns its size in bytes, or -1 if its rank is too high or it is
; not contiguous and row-major. An empty tensor may have any strides, and gets null data.
define internal i64 @read_descriptor(ptr %tensor, ptr %unranked, i64 %element_bytes) nounwind {
entry:
  %both = load %Unranked, ptr %unranked
  %rank = extractvalue %Unranked %both, 0
  %descriptor = extractvalue %Unranked %both, 1
  %aligned = call i64 @word(ptr %descriptor, i64 1)
  %offset = call i64 @word(ptr %descriptor, i64 2)
  %skipped = mul i64 %offset, %element_bytes
  %data = add i64 %aligned, %skipped
  call void @set_word(ptr %tensor, i64 $FarmTensor.data.word, i64 %data)
  call void @set_word(ptr %tensor, i64 $FarmTensor.rank.word, i64 %rank)
  %sizes = getelementptr i64, ptr %descriptor, i64 3
  %strides = getelementptr i64, ptr %sizes, i64 %rank
  %own = getelementptr i64, ptr %tensor, i64 $FarmTensor.sizes.word
  %fits = icmp ule i64 %rank, $MAX_RANK
  br i1 %fits, label %test, label %refuse
test:
  %above = phi i64 [ %rank, %entry ], [ %at, %dimension ]
  %count = phi i64 [ 1, %entry ], [ %more, %dimension ]
  %is_contiguous = phi i1 [ true, %entry ], [ %still, %dimension ]
  %is_done = icmp eq i64 %above, 0
  br i1 %is_done, label %judge, label %dimension
dimension:
  %at = sub i64 %above, 1
  %size = call i64 @word(ptr %sizes, i64 %at)
  %stride = call i64 @word(ptr %strides, i64 %at)
  call void @set_word(ptr %own, i64 %at, i64 %size)
  %is_next = icmp eq i64 %stride, %count
  %is_unit = icmp eq i64 %size, 1
  %is_fine = or i1 %is_next, %is_unit
  %still = and i1 %is_contiguous, %is_fine
  %more = mul i64 %count, %size
  br label %test
judge:
  %is_empty = icmp eq i64 %count, 0
  br i1 %is_empty, label %empty, label %filled
empty:
  store ptr null, ptr %tensor
  ret i64 0
filled:
  %bytes = mul i64 %count, %element_bytes
  %verdict = select i1 %is_contiguous, i64 %bytes, i64 -1
  ret i64 %verdict
refuse:
  ret i64 -1
}

; Describes a FarmTensor to TensorFlow, in a new descriptor. The caller frees that, also after a failure.
define internal void @write_descriptor(ptr %unranked, ptr %tensor) nounwind {
entry:
  %data = call i64 @word(ptr %tensor, i64 $FarmTensor.data.word)
  %rank = call i64 @word(ptr %tensor, i64 $FarmTensor.rank.word)
  %own = getelementptr i64, ptr %tensor, i64 $FarmTensor.sizes.word
  %pairs = mul i64 %rank, 16
  %bytes = add i64 %pairs, 24
  %descriptor = call ptr @malloc(i64 %bytes)
  %with_rank = insertvalue %Unranked poison, i64 %rank, 0
  %both = insertvalue %Unranked %with_rank, ptr %descriptor, 1
  store %Unranked %both, ptr %unranked
  call void @set_word(ptr %descriptor, i64 0, i64 %data)
  call void @set_word(ptr %descriptor, i64 1, i64 %data)
  call void @set_word(ptr %descriptor, i64 2, i64 0)
  %sizes = getelementptr i64, ptr %descriptor, i64 3
  %strides = getelementptr i64, ptr %sizes, i64 %rank
  br label %test
test:
  %above = phi i64 [ %rank, %entry ], [ %at, %dimension ]
  %stride = phi i64 [ 1, %entry ], [ %outer, %dimension ]
  %is_done = icmp eq i64 %above, 0
  br i1 %is_done, label %done, label %dimension
dimension:
  %at = sub i64 %above, 1
  %size = call i64 @word(ptr %own, i64 %at)
  call void @set_word(ptr %sizes, i64 %at, i64 %size)
  call void @set_word(ptr %strides, i64 %at, i64 %stride)
  %outer = mul i64 %stride, %size
  br label %test
done:
  ret void
}

; ---- A call.

; Points a misaligned argument at an aligned copy, since on a CPU it may be a slice that starts anywhere. Returns the
; copy, or null if none was needed or there was no memory for one. In that case the host program refuses the argument.
define internal ptr @realign(ptr %run, ptr %tensor, i64 %bytes) nounwind {
  %data = load ptr, ptr %tensor
  %low_bits = ptrtoint ptr %data to i$ALIGNMENT_BITS
  %is_aligned = icmp eq i$ALIGNMENT_BITS %low_bits, 0
  br i1 %is_aligned, label %none, label %make
make:
  %copy = call ptr @allocate(ptr %run, i64 %bytes)
  %has_failed = icmp eq ptr %copy, null
  br i1 %has_failed, label %none, label %fill
fill:
  call ptr @memmove(ptr %copy, ptr %data, i64 %bytes)
  store ptr %copy, ptr %tensor
  ret ptr %copy
none:
  ret ptr null
}

; Runs the kernel, which is for a CPU if %launch is null. Returns whether the call needs the 64-bit variant instead, in
; which case the results are left unwritten.
define internal i1 @run(ptr %kernel, ptr %launch, ptr %results, ptr %context, ptr %arguments) nounwind {
entry:
  %fields = load %Kernel, ptr %kernel
  %program = extractvalue %Kernel %fields, $Kernel.entry
  %geometries = extractvalue %Kernel %fields, $Kernel.geometries
  %code = extractvalue %Kernel %fields, $Kernel.device_code
  %argument_count = extractvalue %Kernel %fields, $Kernel.argument_count
  %result_count = extractvalue %Kernel %fields, $Kernel.result_count
  %element_sizes = extractvalue %Kernel %fields, $Kernel.element_bytes
  %weights = extractvalue %Kernel %fields, $Kernel.weights
  %is_on_cpu = icmp eq ptr %launch, null
  %run = alloca %Run
  %half = insertvalue %Run poison, ptr %context, 0
  %both = insertvalue %Run %half, ptr %code, 1
  store %Run %both, ptr %run
  ; The optional callback `result` stays null.
  %runtime = alloca %FarmRuntime
  %with_version = insertvalue %FarmRuntime zeroinitializer, i64 $VERSION, $FarmRuntime.version
  %with_size = insertvalue %FarmRuntime %with_version, i64 $FarmRuntime.weights.end, $FarmRuntime.size
  %with_context = insertvalue %FarmRuntime %with_size, ptr %run, $FarmRuntime.context
  %with_allocate = insertvalue %FarmRuntime %with_context, ptr @allocate, $FarmRuntime.allocate
  %with_free = insertvalue %FarmRuntime %with_allocate, ptr @release, $FarmRuntime.free
  %with_copy = insertvalue %FarmRuntime %with_free, ptr @copy, $FarmRuntime.copy
  %with_launch = insertvalue %FarmRuntime %with_copy, ptr %launch, $FarmRuntime.launch
  %with_report_error = insertvalue %FarmRuntime %with_launch, ptr @report, $FarmRuntime.report_error
  %with_print = insertvalue %FarmRuntime %with_report_error, ptr @print, $FarmRuntime.print
  %with_read = insertvalue %FarmRuntime %with_print, ptr @copy, $FarmRuntime.read
  %with_call = insertvalue %FarmRuntime %with_read, ptr @refuse_call, $FarmRuntime.call
  %with_weights = insertvalue %FarmRuntime %with_call, ptr %weights, $FarmRuntime.weights
  store %FarmRuntime %with_weights, ptr %runtime
  %inputs = alloca %FarmTensor, i64 %argument_count
  %outputs = alloca %FarmTensor, i64 %result_count
  %copies = alloca ptr, i64 %argument_count
  ; After a failure, each result is described by this start of a FarmTensor, which has null data and rank 0.
  %nothing = alloca [2 x i64]
  store [2 x i64] zeroinitializer, ptr %nothing
  br label %next_argument
next_argument:
  %taken = phi i64 [ 0, %entry ], [ %more, %taking_done ]
  %has_all = icmp eq i64 %taken, %argument_count
  br i1 %has_all, label %call, label %argument
argument:
  %input = getelementptr %FarmTensor, ptr %inputs, i64 %taken
  %given = getelementptr %Unranked, ptr %arguments, i64 %taken
  %element_bytes = call i64 @word(ptr %element_sizes, i64 %taken)
  %bytes = call i64 @read_descriptor(ptr %input, ptr %given, i64 %element_bytes)
  %is_refused = icmp slt i64 %bytes, 0
  br i1 %is_refused, label %refuse, label %accept
refuse:
  call void @report(ptr %run, i32 $BAD_ARGUMENT, ptr @not_contiguous)
  br label %ended
accept:
  br i1 %is_on_cpu, label %align, label %taking_done
align:
  %made = call ptr @realign(ptr %run, ptr %input, i64 %bytes)
  br label %taking_done
taking_done:
  %copy = phi ptr [ null, %accept ], [ %made, %align ]
  %copy_slot = getelementptr ptr, ptr %copies, i64 %taken
  store ptr %copy, ptr %copy_slot
  %more = add i64 %taken, 1
  br label %next_argument
call:
  %returned = call i32 %program(ptr %runtime, ptr %geometries, ptr %inputs, ptr %outputs)
  br label %ended
ended:
  %status = phi i32 [ $BAD_ARGUMENT, %refuse ], [ %returned, %call ]
  br label %next_copy
next_copy:
  %freed = phi i64 [ 0, %ended ], [ %next_freed, %look ], [ %next_freed, %free_copy ]
  %has_freed_all = icmp eq i64 %freed, %taken
  br i1 %has_freed_all, label %judge, label %look
look:
  %next_freed = add i64 %freed, 1
  %own_slot = getelementptr ptr, ptr %copies, i64 %freed
  %own = load ptr, ptr %own_slot
  %is_none = icmp eq ptr %own, null
  br i1 %is_none, label %next_copy, label %free_copy
free_copy:
  call void @release(ptr %run, ptr %own)
  br label %next_copy
judge:
  %succeeded = icmp eq i32 %status, 0
  %is_too_large = icmp eq i32 %status, $TOO_LARGE
  br i1 %is_too_large, label %done, label %next_result
next_result:
  %number = phi i64 [ 0, %judge ], [ %following, %result ]
  %has_given_all = icmp eq i64 %number, %result_count
  br i1 %has_given_all, label %done, label %result
result:
  %output = getelementptr %FarmTensor, ptr %outputs, i64 %number
  %described = select i1 %succeeded, ptr %output, ptr %nothing
  %place = getelementptr %Unranked, ptr %results, i64 %number
  call void @write_descriptor(ptr %place, ptr %described)
  %following = add i64 %number, 1
  br label %next_result
done:
  ret i1 %is_too_large
}
