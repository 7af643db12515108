; A runtime's callbacks for a CPU, as native code. Every CPU target's shared library exports a table of them, which
; support.py adds. With it, farm/runtime/calls/fast_path.py calls a kernel without being called back in Python.
; The context is an array of the results' addresses.

declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @memmove(ptr, ptr, i64)

define internal ptr @allocate(ptr %context, i64 %bytes) nounwind {
  ; Some allocators align a block to $ALIGNMENT bytes only if it has as many.
  %padded = call i64 @llvm.umax.i64(i64 %bytes, i64 $ALIGNMENT)
  %data = call ptr @malloc(i64 %padded)
  ret ptr %data
}

define internal void @release(ptr %context, ptr %data) nounwind {
  call void @free(ptr %data)
  ret void
}

define internal i32 @copy(ptr %context, ptr %to, ptr %from, i64 %bytes, i32 %direction) nounwind {
  call ptr @memmove(ptr %to, ptr %from, i64 %bytes)
  ret i32 0
}

; The caller makes a failed call again with its own callbacks, and gets the message then.
define internal void @ignore(ptr %context, i32 %code, ptr %message) nounwind {
  ret void
}

; Returns null for storage that is misaligned, which fails the call.
define internal ptr @result(ptr %context, i64 %number, i64 %bytes) nounwind {
  %slot = getelementptr ptr, ptr %context, i64 %number
  %data = load ptr, ptr %slot
  %low_bits = ptrtoint ptr %data to i$ALIGNMENT_BITS
  %is_aligned = icmp eq i$ALIGNMENT_BITS %low_bits, 0
  %usable = select i1 %is_aligned, ptr %data, ptr null
  ret ptr %usable
}
