; What every host program links: shape arithmetic, error messages, and the calls through the runtime's table.
; It needs no C library. docs/artifacts.md gives the first three types in C.

%Runtime = type { i64, i64, ptr, ptr, ptr, ptr, ptr, ptr, ptr, ptr, ptr, ptr }
; version, size, context, allocate, free, copy, launch, report_error, print, read, call, result
%Geometry = type { i64, i64, i64 }           ; block size, elements per thread, most blocks
%Tensor = type { ptr, i64, [64 x i64] }      ; data, then a shape: its rank and its sizes
%State = type { [64 x i64], i64, ptr, ptr, ptr, ptr, i64, i64 }
; scratch, status, runtime, geometries, arguments, results, most elements, the code for more than that

@scalar_shape = private constant [65 x i64] zeroinitializer
@bad_version = private constant [61 x i8] c"the runtime's table has version %d, and this program needs 1\00"
@bad_shape = private constant [68 x i8] c"argument %d has a negative size, or a rank that is not from 0 to 64\00"
@misaligned = private constant [53 x i8] c"argument %d does not start at a multiple of 16 bytes\00"
@too_large = private constant [98 x i8] c"a tensor has %d elements, and the limit is %d. The option index_64bit lifts the limit of 2^31 - 1\00"
@no_memory = private constant [25 x i8] c"cannot allocate %d bytes\00"
@copy_failed = private constant [29 x i8] c"a copy failed with status %d\00"
@launch_failed = private constant [31 x i8] c"a launch failed with status %d\00"
@too_short = private constant [86 x i8] c"the runtime's table has %d bytes, and this program needs %d: it uses `read` or `call`\00"
@call_failed = private constant [36 x i8] c"a custom call failed with status %d\00"
@rank_too_high = private constant [102 x i8] c"the broadcast to %s has rank %d after merging dimensions, and the option max_supported_rank allows %d\00"

define weak hidden i64 @farm_status(ptr %state) nounwind {
  %field = getelementptr %State, ptr %state, i32 0, i32 1
  %status = load i64, ptr %field
  ret i64 %status
}

; A field of the runtime's table.
define internal ptr @callback(ptr %state, i64 %word) nounwind {
  %field = getelementptr %State, ptr %state, i32 0, i32 2
  %runtime = load ptr, ptr %field
  %slot = getelementptr ptr, ptr %runtime, i64 %word
  %value = load ptr, ptr %slot
  ret ptr %value
}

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

; ---- Messages. A message is a length followed by room for 2048 bytes; what does not fit is dropped.

define internal void @put(ptr %message, i8 %byte) nounwind {
  %length = load i64, ptr %message
  %text = getelementptr i8, ptr %message, i64 8
  %end = getelementptr i8, ptr %text, i64 %length
  store i8 %byte, ptr %end
  %has_room = icmp ult i64 %length, 2047
  %step = zext i1 %has_room to i64
  %longer = add i64 %length, %step
  store i64 %longer, ptr %message
  ret void
}

define internal void @put_digits(ptr %message, i64 %number) nounwind {
  %rest = udiv i64 %number, 10
  %has_more = icmp ne i64 %rest, 0
  br i1 %has_more, label %leading, label %last
leading:
  call void @put_digits(ptr %message, i64 %rest)
  br label %last
last:
  %digit = urem i64 %number, 10
  %narrow = trunc i64 %digit to i8
  %byte = add i8 %narrow, 48
  call void @put(ptr %message, i8 %byte)
  ret void
}

define internal void @put_number(ptr %message, i64 %number) nounwind {
  %is_negative = icmp slt i64 %number, 0
  br i1 %is_negative, label %sign, label %digits
sign:
  call void @put(ptr %message, i8 45)        ; -
  br label %digits
digits:
  %magnitude = call i64 @llvm.abs.i64(i64 %number, i1 false)
  call void @put_digits(ptr %message, i64 %magnitude)
  ret void
}

define internal void @put_shape(ptr %message, ptr %shape) nounwind {
entry:
  %rank = load i64, ptr %shape
  call void @put(ptr %message, i8 91)        ; [
  %is_scalar = icmp eq i64 %rank, 0
  br i1 %is_scalar, label %close, label %size
size:
  %at = phi i64 [ 1, %entry ], [ %next, %comma ]
  %value = call i64 @word(ptr %shape, i64 %at)
  call void @put_number(ptr %message, i64 %value)
  %is_last = icmp eq i64 %at, %rank
  br i1 %is_last, label %close, label %comma
comma:
  call void @put(ptr %message, i8 44)
  call void @put(ptr %message, i8 32)
  %next = add i64 %at, 1
  br label %size
close:
  call void @put(ptr %message, i8 93)        ; ]
  ret void
}

; Records and reports the run's first failure. %d and %s in the format take the scratch words in turn.
define internal void @fail(ptr %state, i64 %code, ptr %format) nounwind {
entry:
  %message = alloca [257 x i64]
  store i64 0, ptr %message
  %status = call i64 @farm_status(ptr %state)
  %is_first = icmp eq i64 %status, 0
  br i1 %is_first, label %scan, label %done
scan:
  %at = phi ptr [ %format, %entry ], [ %after, %plain ], [ %past, %number ], [ %past, %shape ], [ %past, %percent ]
  %used = phi i64 [ 0, %entry ], [ %used, %plain ], [ %more, %number ], [ %more, %shape ], [ %used, %percent ]
  %byte = load i8, ptr %at
  %after = getelementptr i8, ptr %at, i64 1
  switch i8 %byte, label %plain [ i8 0, label %report  i8 37, label %directive ]
plain:
  call void @put(ptr %message, i8 %byte)
  br label %scan
directive:
  %kind = load i8, ptr %after
  %past = getelementptr i8, ptr %at, i64 2
  %value = call i64 @word(ptr %state, i64 %used)
  %more = add i64 %used, 1
  switch i8 %kind, label %percent [ i8 100, label %number  i8 115, label %shape ]
number:
  call void @put_number(ptr %message, i64 %value)
  br label %scan
shape:
  %record = inttoptr i64 %value to ptr
  call void @put_shape(ptr %message, ptr %record)
  br label %scan
percent:
  call void @put(ptr %message, i8 37)
  br label %scan
report:
  call void @put(ptr %message, i8 0)
  %field = getelementptr %State, ptr %state, i32 0, i32 1
  store i64 %code, ptr %field
  %text = getelementptr i8, ptr %message, i64 8
  %context = call ptr @callback(ptr %state, i64 2)
  %report_error = call ptr @callback(ptr %state, i64 7)
  %narrow = trunc i64 %code to i32
  call void %report_error(ptr %context, i32 %narrow, ptr %text)
  br label %done
done:
  ret void
}

; Codes: 1 a bad argument, 2 no memory, 3 a failure of the runtime, 4 a call for the 64-bit variant.
define internal void @fail_if(ptr %state, i1 %failed, i64 %code, ptr %format, i64 %first, i64 %second) nounwind {
  br i1 %failed, label %report, label %done
report:
  call void @set_word(ptr %state, i64 0, i64 %first)
  call void @set_word(ptr %state, i64 1, i64 %second)
  call void @fail(ptr %state, i64 %code, ptr %format)
  br label %done
done:
  ret void
}

define weak hidden void @farm_check(ptr %state, i64 %holds, ptr %format) nounwind {
  %failed = icmp eq i64 %holds, 0
  br i1 %failed, label %report, label %done
report:
  call void @fail(ptr %state, i64 1, ptr %format)
  br label %done
done:
  ret void
}

; ---- Shapes.

; Saturates, so that an overflow is a tensor that is too large and not a small one.
define weak hidden i64 @farm_multiply(i64 %left, i64 %right) nounwind {
  %both = call { i64, i1 } @llvm.smul.with.overflow.i64(i64 %left, i64 %right)
  %product = extractvalue { i64, i1 } %both, 0
  %overflowed = extractvalue { i64, i1 } %both, 1
  %result = select i1 %overflowed, i64 9223372036854775807, i64 %product
  ret i64 %result
}

; The size that is %back places before the last one, or 1 beyond the rank.
define internal i64 @size_from_end(ptr %shape, i64 %back) nounwind {
  %rank = load i64, ptr %shape
  %exists = icmp ult i64 %back, %rank
  %at = call i64 @llvm.usub.sat.i64(i64 %rank, i64 %back)
  %size = call i64 @word(ptr %shape, i64 %at)
  %result = select i1 %exists, i64 %size, i64 1
  ret i64 %result
}

; Gives -1 for a shape that is not valid.
define weak hidden i64 @farm_element_count(ptr %shape) nounwind {
entry:
  %rank = load i64, ptr %shape
  %rank_is_valid = icmp ule i64 %rank, 64
  br i1 %rank_is_valid, label %test, label %invalid
test:
  %back = phi i64 [ 0, %entry ], [ %next, %multiply ]
  %count = phi i64 [ 1, %entry ], [ %product, %multiply ]
  %is_done = icmp eq i64 %back, %rank
  br i1 %is_done, label %done, label %multiply
multiply:
  %size = call i64 @size_from_end(ptr %shape, i64 %back)
  %product = call i64 @farm_multiply(i64 %count, i64 %size)
  %next = add i64 %back, 1
  %is_negative = icmp slt i64 %size, 0
  br i1 %is_negative, label %invalid, label %test
done:
  ret i64 %count
invalid:
  ret i64 -1
}

; Writes the broadcast of two shapes by NumPy's rule, and gives 0 if there is none.
define weak hidden i64 @farm_broadcast_shapes(ptr %left, ptr %right, ptr %result) nounwind {
entry:
  %left_rank = load i64, ptr %left
  %right_rank = load i64, ptr %right
  %rank = call i64 @llvm.umax.i64(i64 %left_rank, i64 %right_rank)
  store i64 %rank, ptr %result
  br label %test
test:
  %back = phi i64 [ 0, %entry ], [ %next, %combine ]
  %all_fit = phi i1 [ true, %entry ], [ %still_fit, %combine ]
  %is_done = icmp eq i64 %back, %rank
  br i1 %is_done, label %done, label %combine
combine:
  %first = call i64 @size_from_end(ptr %left, i64 %back)
  %second = call i64 @size_from_end(ptr %right, i64 %back)
  %first_is_unit = icmp eq i64 %first, 1
  %size = select i1 %first_is_unit, i64 %second, i64 %first
  %second_is_unit = icmp eq i64 %second, 1
  %second_is_equal = icmp eq i64 %second, %size
  %fits = or i1 %second_is_unit, %second_is_equal
  %still_fit = and i1 %all_fit, %fits
  %at = sub i64 %rank, %back
  call void @set_word(ptr %result, i64 %at, i64 %size)
  %next = add i64 %back, 1
  br label %test
done:
  %verdict = zext i1 %all_fit to i64
  ret i64 %verdict
}

; Whether two shapes are equal, or one of them is a scalar's.
define weak hidden i64 @farm_shapes_match(ptr %left, ptr %right) nounwind {
entry:
  %left_rank = load i64, ptr %left
  %right_rank = load i64, ptr %right
  %lower_rank = call i64 @llvm.umin.i64(i64 %left_rank, i64 %right_rank)
  %has_scalar = icmp eq i64 %lower_rank, 0
  br i1 %has_scalar, label %yes, label %compare
compare:
  %at = phi i64 [ 0, %entry ], [ %next, %advance ]
  %first = call i64 @word(ptr %left, i64 %at)
  %second = call i64 @word(ptr %right, i64 %at)
  %is_equal = icmp eq i64 %first, %second
  br i1 %is_equal, label %advance, label %no
advance:
  %next = add i64 %at, 1
  %is_last = icmp eq i64 %at, %left_rank
  br i1 %is_last, label %yes, label %compare
yes:
  ret i64 1
no:
  ret i64 0
}

; A bit for each of the shapes in the scratch words that is not broadcast along this dimension.
define internal i64 @operands_along(ptr %state, i64 %operands, i64 %back) nounwind {
entry:
  br label %operand
operand:
  %number = phi i64 [ 0, %entry ], [ %next, %operand ]
  %mask = phi i64 [ 0, %entry ], [ %wider, %operand ]
  %slot = getelementptr ptr, ptr %state, i64 %number
  %shape = load ptr, ptr %slot
  %size = call i64 @size_from_end(ptr %shape, i64 %back)
  %moves = icmp ne i64 %size, 1
  %flag = zext i1 %moves to i64
  %bit = shl i64 %flag, %number
  %wider = or i64 %mask, %bit
  %next = add i64 %number, 1
  %is_done = icmp eq i64 %next, %operands
  br i1 %is_done, label %done, label %operand
done:
  ret i64 %wider
}

; One operand's stride in each loop, from the loops' extents and masks.
define internal void @write_strides(ptr %strides, ptr %extents, ptr %masks, i64 %loops, i64 %number) nounwind {
entry:
  br label %loop
loop:
  %above = phi i64 [ %loops, %entry ], [ %at, %loop ]
  %inner = phi i64 [ 1, %entry ], [ %outer, %loop ]
  %at = sub i64 %above, 1
  %mask = call i64 @word(ptr %masks, i64 %at)
  %shifted = lshr i64 %mask, %number
  %moves = trunc i64 %shifted to i1
  %stride = select i1 %moves, i64 %inner, i64 0
  call void @set_word(ptr %strides, i64 %at, i64 %stride)
  %extent = call i64 @word(ptr %extents, i64 %at)
  %spanned = mul i64 %inner, %extent
  %outer = select i1 %moves, i64 %spanned, i64 %inner
  %is_done = icmp eq i64 %at, 0
  br i1 %is_done, label %done, label %loop
done:
  ret void
}

; Lays a broadcast out as %loops loops: neighbouring dimensions merge where the same operands move along them.
; The operands' shapes are in the scratch words. %layout gets the extents, then each operand's strides.
define weak hidden void @farm_merge_dimensions(ptr %state, ptr %shape, i64 %operands, i64 %loops, ptr %layout) nounwind {
entry:
  %masks = alloca [64 x i64]
  %rank = load i64, ptr %shape
  %count = call i64 @farm_element_count(ptr %shape)
  br label %clear
clear:
  %loop = phi i64 [ 0, %entry ], [ %next_loop, %clear ]
  call void @set_word(ptr %layout, i64 %loop, i64 1)
  call void @set_word(ptr %masks, i64 %loop, i64 0)
  %next_loop = add i64 %loop, 1
  %is_clear = icmp eq i64 %next_loop, %loops
  br i1 %is_clear, label %test, label %clear
test:
  %back = phi i64 [ 0, %clear ], [ %next, %inspect ], [ %next, %merge ]
  %merged = phi i64 [ 0, %clear ], [ %merged, %inspect ], [ %now_merged, %merge ]
  %previous = phi i64 [ -1, %clear ], [ %previous, %inspect ], [ %mask, %merge ]
  %is_done = icmp eq i64 %back, %rank
  br i1 %is_done, label %strides, label %inspect
inspect:
  %next = add i64 %back, 1
  %size = call i64 @size_from_end(ptr %shape, i64 %back)
  %is_unit = icmp eq i64 %size, 1
  br i1 %is_unit, label %test, label %merge
merge:
  %mask = call i64 @operands_along(ptr %state, i64 %operands, i64 %back)
  %is_new = icmp ne i64 %mask, %previous
  %added = zext i1 %is_new to i64
  %now_merged = add i64 %merged, %added
  %at = call i64 @llvm.usub.sat.i64(i64 %loops, i64 %now_merged)
  %extent = call i64 @word(ptr %layout, i64 %at)
  %longer = call i64 @farm_multiply(i64 %extent, i64 %size)
  call void @set_word(ptr %layout, i64 %at, i64 %longer)
  call void @set_word(ptr %masks, i64 %at, i64 %mask)
  br label %test
strides:
  %number = phi i64 [ 0, %test ], [ %row, %strides ]
  %row = add i64 %number, 1
  %start = mul i64 %row, %loops
  %own = getelementptr i64, ptr %layout, i64 %start
  call void @write_strides(ptr %own, ptr %layout, ptr %masks, i64 %loops, i64 %number)
  %is_written = icmp eq i64 %row, %operands
  br i1 %is_written, label %judge, label %strides
judge:
  %is_too_high = icmp ugt i64 %merged, %loops
  %has_elements = icmp ne i64 %count, 0
  %failed = and i1 %is_too_high, %has_elements
  %address = ptrtoint ptr %shape to i64
  call void @set_word(ptr %state, i64 2, i64 %loops)
  call void @fail_if(ptr %state, i1 %failed, i64 1, ptr @rank_too_high, i64 %address, i64 %merged)
  ret void
}

define internal void @check_count(ptr %state, i64 %count) nounwind {
  %field = getelementptr %State, ptr %state, i32 0, i32 6
  %limit = load i64, ptr %field
  %code = call i64 @word(ptr %state, i64 70)
  %is_too_large = icmp ugt i64 %count, %limit
  call void @fail_if(ptr %state, i1 %is_too_large, i64 %code, ptr @too_large, i64 %count, i64 %limit)
  ret void
}

; ---- Arguments and results.

define weak hidden void @farm_begin(ptr %state, ptr %runtime, ptr %geometries, ptr %arguments, ptr %results, i64 %limit, i64 %code) nounwind {
  call void @set_word(ptr %state, i64 70, i64 %code)
  %fields = getelementptr %State, ptr %state, i32 0, i32 1
  %with_runtime = insertvalue { i64, ptr, ptr, ptr, ptr, i64 } zeroinitializer, ptr %runtime, 1
  %with_geometries = insertvalue { i64, ptr, ptr, ptr, ptr, i64 } %with_runtime, ptr %geometries, 2
  %with_arguments = insertvalue { i64, ptr, ptr, ptr, ptr, i64 } %with_geometries, ptr %arguments, 3
  %with_results = insertvalue { i64, ptr, ptr, ptr, ptr, i64 } %with_arguments, ptr %results, 4
  %whole = insertvalue { i64, ptr, ptr, ptr, ptr, i64 } %with_results, i64 %limit, 5
  store { i64, ptr, ptr, ptr, ptr, i64 } %whole, ptr %fields
  %version = load i64, ptr %runtime
  %is_foreign = icmp ne i64 %version, 1
  call void @fail_if(ptr %state, i1 %is_foreign, i64 3, ptr @bad_version, i64 %version, i64 0)
  ret void
}

; %table is the state's word for the arguments or for the results.
define internal ptr @tensor(ptr %state, i64 %table, i64 %number) nounwind {
  %field = getelementptr ptr, ptr %state, i64 %table
  %tensors = load ptr, ptr %field
  %tensor = getelementptr %Tensor, ptr %tensors, i64 %number
  ret ptr %tensor
}

define weak hidden ptr @farm_argument(ptr %state, i64 %number) nounwind {
  %tensor = call ptr @tensor(ptr %state, i64 67, i64 %number)
  %shape = getelementptr %Tensor, ptr %tensor, i32 0, i32 1
  %count = call i64 @farm_element_count(ptr %shape)
  %is_invalid = icmp slt i64 %count, 0
  call void @fail_if(ptr %state, i1 %is_invalid, i64 1, ptr @bad_shape, i64 %number, i64 0)
  call void @check_count(ptr %state, i64 %count)
  %data = load ptr, ptr %tensor
  %low_bits = ptrtoint ptr %data to i4
  %is_misaligned = icmp ne i4 %low_bits, 0
  call void @fail_if(ptr %state, i1 %is_misaligned, i64 1, ptr @misaligned, i64 %number, i64 0)
  ret ptr %data
}

; After a failure this is a scalar's shape, so that nothing reads by a rank that was refused.
define weak hidden ptr @farm_argument_shape(ptr %state, i64 %number) nounwind {
  %tensor = call ptr @tensor(ptr %state, i64 67, i64 %number)
  %shape = getelementptr %Tensor, ptr %tensor, i32 0, i32 1
  %status = call i64 @farm_status(ptr %state)
  %is_running = icmp eq i64 %status, 0
  %result = select i1 %is_running, ptr %shape, ptr @scalar_shape
  ret ptr %result
}

define weak hidden void @farm_set_result(ptr %state, i64 %number, ptr %data) nounwind {
  %tensor = call ptr @tensor(ptr %state, i64 68, i64 %number)
  store ptr %data, ptr %tensor
  ret void
}

define weak hidden void @farm_set_result_shape(ptr %state, i64 %number, ptr %shape) nounwind {
  %tensor = call ptr @tensor(ptr %state, i64 68, i64 %number)
  %own = getelementptr %Tensor, ptr %tensor, i32 0, i32 1
  call i64 @farm_broadcast_shapes(ptr %shape, ptr @scalar_shape, ptr %own)
  ret void
}

; A run that failed gives no results: it frees those that it had made, unless their storage is the caller's.
define weak hidden i64 @farm_end(ptr %state, i64 %results) nounwind {
entry:
  %status = call i64 @farm_status(ptr %state)
  %succeeded = icmp eq i64 %status, 0
  %has_storage = call i1 @has_result_callback(ptr %state)
  br i1 %succeeded, label %done, label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %release ]
  %is_done = icmp eq i64 %number, %results
  br i1 %is_done, label %done, label %release
release:
  %tensor = call ptr @tensor(ptr %state, i64 68, i64 %number)
  %data = load ptr, ptr %tensor
  %own = select i1 %has_storage, ptr null, ptr %data
  call void @farm_free(ptr %state, ptr %own)
  store ptr null, ptr %tensor
  %next = add i64 %number, 1
  br label %test
done:
  ret i64 %status
}

; ---- The runtime's callbacks. None but free is called after a failure, or for nothing.

define internal i1 @has_work(ptr %state, i64 %amount) nounwind {
  %status = call i64 @farm_status(ptr %state)
  %is_running = icmp eq i64 %status, 0
  %is_something = icmp ne i64 %amount, 0
  %result = and i1 %is_running, %is_something
  ret i1 %result
}

define weak hidden ptr @farm_allocate(ptr %state, i64 %count, i64 %element_bytes) nounwind {
  call void @check_count(ptr %state, i64 %count)
  %has_work = call i1 @has_work(ptr %state, i64 %count)
  br i1 %has_work, label %work, label %skip
work:
  %bytes = mul i64 %count, %element_bytes
  %context = call ptr @callback(ptr %state, i64 2)
  %allocate = call ptr @callback(ptr %state, i64 3)
  %data = call ptr %allocate(ptr %context, i64 %bytes)
  %failed = icmp eq ptr %data, null
  call void @fail_if(ptr %state, i1 %failed, i64 2, ptr @no_memory, i64 %bytes, i64 0)
  ret ptr %data
skip:
  ret ptr null
}

define internal i1 @has_result_callback(ptr %state) nounwind {
  %field = call ptr @callback(ptr %state, i64 1)
  %size = ptrtoint ptr %field to i64
  %is_long = icmp sge i64 %size, 96
  br i1 %is_long, label %look, label %no
look:
  %result = call ptr @callback(ptr %state, i64 11)
  %is_set = icmp ne ptr %result, null
  ret i1 %is_set
no:
  ret i1 false
}

; The storage for a result that is about to be computed.
define weak hidden ptr @farm_result(ptr %state, i64 %number, i64 %count, i64 %element_bytes) nounwind {
  %has_storage = call i1 @has_result_callback(ptr %state)
  br i1 %has_storage, label %ask, label %allocate
allocate:
  %allocated = call ptr @farm_allocate(ptr %state, i64 %count, i64 %element_bytes)
  ret ptr %allocated
ask:
  call void @check_count(ptr %state, i64 %count)
  %has_work = call i1 @has_work(ptr %state, i64 %count)
  br i1 %has_work, label %work, label %skip
work:
  %bytes = mul i64 %count, %element_bytes
  %context = call ptr @callback(ptr %state, i64 2)
  %result = call ptr @callback(ptr %state, i64 11)
  %data = call ptr %result(ptr %context, i64 %number, i64 %bytes)
  %failed = icmp eq ptr %data, null
  call void @fail_if(ptr %state, i1 %failed, i64 2, ptr @no_memory, i64 %bytes, i64 0)
  ret ptr %data
skip:
  ret ptr null
}

; Makes a result of a temporary, which moves if the caller has storage for it.
define weak hidden ptr @farm_deliver(ptr %state, i64 %number, ptr %data, i64 %count, i64 %element_bytes) nounwind {
  %has_storage = call i1 @has_result_callback(ptr %state)
  br i1 %has_storage, label %move, label %keep
move:
  %storage = call ptr @farm_result(ptr %state, i64 %number, i64 %count, i64 %element_bytes)
  %bytes = mul i64 %count, %element_bytes
  call void @farm_copy(ptr %state, ptr %storage, ptr %data, i64 %bytes, i64 1)
  call void @farm_free(ptr %state, ptr %data)
  ret ptr %storage
keep:
  ret ptr %data
}

define weak hidden void @farm_free(ptr %state, ptr %data) nounwind {
  %is_null = icmp eq ptr %data, null
  br i1 %is_null, label %done, label %work
work:
  %context = call ptr @callback(ptr %state, i64 2)
  %free = call ptr @callback(ptr %state, i64 4)
  call void %free(ptr %context, ptr %data)
  br label %done
done:
  ret void
}

define internal void @check_status(ptr %state, i32 %status, ptr %format) nounwind {
  %failed = icmp ne i32 %status, 0
  %wide = sext i32 %status to i64
  call void @fail_if(ptr %state, i1 %failed, i64 3, ptr %format, i64 %wide, i64 0)
  ret void
}

define weak hidden void @farm_copy(ptr %state, ptr %to, ptr %from, i64 %bytes, i64 %direction) nounwind {
  %stays = icmp eq ptr %to, %from
  %moved = select i1 %stays, i64 0, i64 %bytes
  %has_work = call i1 @has_work(ptr %state, i64 %moved)
  br i1 %has_work, label %work, label %done
work:
  %context = call ptr @callback(ptr %state, i64 2)
  %copy = call ptr @callback(ptr %state, i64 5)
  %narrow = trunc i64 %direction to i32
  %status = call i32 %copy(ptr %context, ptr %to, ptr %from, i64 %bytes, i32 %narrow)
  call void @check_status(ptr %state, i32 %status, ptr @copy_failed)
  br label %done
done:
  ret void
}

; Whether to use a callback that the first runtimes did not have.
define internal i1 @may_use(ptr %state, i64 %word) nounwind {
  %field = call ptr @callback(ptr %state, i64 1)
  %size = ptrtoint ptr %field to i64
  %start = mul i64 %word, 8
  %end = add i64 %start, 8
  %is_short = icmp slt i64 %size, %end
  call void @fail_if(ptr %state, i1 %is_short, i64 3, ptr @too_short, i64 %size, i64 %end)
  %has_work = call i1 @has_work(ptr %state, i64 1)
  ret i1 %has_work
}

; An integer of up to 8 bytes from the device, or 0 after a failure.
define weak hidden i64 @farm_read(ptr %state, ptr %from, i64 %bytes) nounwind {
  %word = alloca i64
  store i64 0, ptr %word
  %may_use = call i1 @may_use(ptr %state, i64 9)
  br i1 %may_use, label %work, label %done
work:
  %context = call ptr @callback(ptr %state, i64 2)
  %read = call ptr @callback(ptr %state, i64 9)
  %status = call i32 %read(ptr %context, ptr %word, ptr %from, i64 %bytes)
  call void @check_status(ptr %state, i32 %status, ptr @copy_failed)
  br label %done
done:
  %value = load i64, ptr %word
  ret i64 %value
}

define weak hidden void @farm_call(ptr %state, ptr %target, ptr %config, ptr %dtypes, ptr %tensors, i64 %arguments, i64 %results) nounwind {
  %may_use = call i1 @may_use(ptr %state, i64 10)
  br i1 %may_use, label %work, label %done
work:
  %context = call ptr @callback(ptr %state, i64 2)
  %call = call ptr @callback(ptr %state, i64 10)
  %status = call i32 %call(ptr %context, ptr %target, ptr %config, ptr %dtypes, ptr %tensors, i64 %arguments, i64 %results)
  call void @check_status(ptr %state, i32 %status, ptr @call_failed)
  br label %done
done:
  ret void
}

; The kernel's arguments are in the scratch words, the element count first.
; Every supported host is little-endian, so a word also serves a kernel that reads 32 bits of it.
define weak hidden void @farm_launch(ptr %state, ptr %name, i64 %number) nounwind {
entry:
  %arguments = alloca [64 x ptr]
  %grid = alloca [3 x i64]
  %block = alloca [3 x i64]
  %count = load i64, ptr %state
  %has_work = call i1 @has_work(ptr %state, i64 %count)
  br i1 %has_work, label %point, label %done
point:
  %at = phi i64 [ 0, %entry ], [ %next, %point ]
  %word = getelementptr i64, ptr %state, i64 %at
  %slot = getelementptr ptr, ptr %arguments, i64 %at
  store ptr %word, ptr %slot
  %next = add i64 %at, 1
  %is_ready = icmp eq i64 %next, 64
  br i1 %is_ready, label %work, label %point
work:
  %field = getelementptr %State, ptr %state, i32 0, i32 3
  %geometries = load ptr, ptr %field
  %own = getelementptr %Geometry, ptr %geometries, i64 %number
  %geometry = load %Geometry, ptr %own
  %threads = extractvalue %Geometry %geometry, 0
  %per_thread = extractvalue %Geometry %geometry, 1
  %most_blocks = extractvalue %Geometry %geometry, 2
  %per_block = mul i64 %threads, %per_thread
  %last = sub i64 %count, 1
  %last_block = udiv i64 %last, %per_block
  %needed = add i64 %last_block, 1
  %blocks = call i64 @llvm.umin.i64(i64 %needed, i64 %most_blocks)
  store [3 x i64] [i64 1, i64 1, i64 1], ptr %grid
  store [3 x i64] [i64 1, i64 1, i64 1], ptr %block
  store i64 %blocks, ptr %grid
  store i64 %threads, ptr %block
  %context = call ptr @callback(ptr %state, i64 2)
  %launch = call ptr @callback(ptr %state, i64 6)
  %status = call i32 %launch(ptr %context, ptr %name, ptr %grid, ptr %block, ptr %arguments)
  call void @check_status(ptr %state, i32 %status, ptr @launch_failed)
  br label %done
done:
  ret void
}

define weak hidden void @farm_print(ptr %state, ptr %label, ptr %dtype, ptr %data, i64 %count) nounwind {
  %has_work = call i1 @has_work(ptr %state, i64 1)
  br i1 %has_work, label %work, label %done
work:
  %context = call ptr @callback(ptr %state, i64 2)
  %print = call ptr @callback(ptr %state, i64 8)
  call void %print(ptr %context, ptr %label, ptr %dtype, ptr %data, i64 %count)
  br label %done
done:
  ret void
}
