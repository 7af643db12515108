; A runtime's callbacks for a CPU, as native code. With them, farm/runtime/repeats.py calls a kernel without being
; called back. The context is an array of the results' addresses.

; allocate, free, copy, launch, report_error, print, read, call, result
@farm_cpu_callbacks = constant [9 x ptr] [
  ptr @allocate, ptr @release, ptr @copy, ptr null, ptr @ignore, ptr null, ptr null, ptr null, ptr @result
]

declare ptr @malloc(i64)
declare void @free(ptr)
declare ptr @memmove(ptr, ptr, i64)

define internal ptr @allocate(ptr %context, i64 %bytes) nounwind {
  ; Some allocators align a block to 16 bytes only if it has as many.
  %padded = call i64 @llvm.umax.i64(i64 %bytes, i64 16)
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

define internal void @ignore(ptr %context, i32 %code, ptr %message) nounwind {
  ret void
}

define internal ptr @result(ptr %context, i64 %number, i64 %bytes) nounwind {
  %slot = getelementptr ptr, ptr %context, i64 %number
  %data = load ptr, ptr %slot
  %low_bits = ptrtoint ptr %data to i4
  %is_aligned = icmp eq i4 %low_bits, 0
  %usable = select i1 %is_aligned, ptr %data, ptr null
  ret ptr %usable
}
