; Checks that each access lies inside one buffer and is as aligned as it claims, and records faults.
; simulator/checks.py inserts the calls, and leaves out accesses to a thread's stack and to tables of constants.
; A fault does not stop the thread. The launch ends once the whole block has reached its next barrier, or ended.

; A faulty access is redirected here, so that it cannot harm the process. Concurrent launches can share this memory,
; since the results of a launch with a fault are thrown away.
@spare = internal global [1024 x i8] zeroinitializer, align 1024

; Checks an access, and returns the address in this process at which to make it.
; %origin is the number of the pointer argument that %address was derived from, which fixes the buffer that it must
; stay in. It is -1 if that is not known, and -2 for shared memory. From 64 on, it counts as not known, and then any
; buffer will do.
; %flagged_kind is 0 for a read, 1 for a write, 2 for an atomic, 3 for a read through the read-only cache, 4 for a write
; that may repeat another thread's, 5 for a read that race detection ignores, 6 for the start of an asynchronous write,
; and 7 for its landing. With 24 added, the access may reach the end of the 4-byte word that holds the buffer's last byte.
; If %bytes is 0, this only checks the alignment of a pointer.
define hidden i64 @farm_sim_check(ptr %thread, i64 %origin, i64 %address, i64 %bytes, i64 %alignment, i64 %flagged_kind) nounwind {
entry:
  %kind = and i64 %flagged_kind, 7
  %is_claim = icmp eq i64 %bytes, 0
  %mask = sub i64 %alignment, 1
  %excess = and i64 %address, %mask
  %is_aligned = icmp eq i64 %excess, 0
  br i1 %is_claim, label %claim, label %find
claim:
  br i1 %is_aligned, label %nowhere, label %fault
find:
  %run = load ptr, ptr %thread
  %memory = call ptr @memory_of(ptr %run, i64 %origin, i64 %address)
  %is_wild = icmp eq ptr %memory, null
  br i1 %is_wild, label %fault, label %bound
bound:
  %record = load %Memory, ptr %memory
  %start = extractvalue %Memory %record, 0
  %size = extractvalue %Memory %record, 1
  %offset = sub i64 %address, %start
  ; This is 3 if 24 was added, which rounds the size up to a multiple of 4, and otherwise 0.
  %rounding = lshr i64 %flagged_kind, 3
  %padded = add i64 %size, %rounding
  %rounding_mask = xor i64 %rounding, -1
  %limit = and i64 %padded, %rounding_mask
  %reach = call i64 @llvm.uadd.sat.i64(i64 %offset, i64 %bytes)
  %is_inside = icmp ule i64 %reach, %limit
  br i1 %is_inside, label %align, label %fault
align:
  br i1 %is_aligned, label %allow, label %fault
allow:
  %is_look = icmp eq i64 %kind, 5
  br i1 %is_look, label %translate, label %follow
follow:
  call void @show_access(ptr %thread, ptr %memory, i64 %address, i64 %bytes, i64 %kind)
  call void @track(ptr %thread, ptr %memory, i64 %offset, i64 %bytes, i64 %kind)
  br label %translate
translate:
  %data = extractvalue %Memory %record, 2
  %real = add i64 %data, %offset
  ret i64 %real
fault:
  %fault_kind = phi i64 [ 2, %claim ], [ 1, %find ], [ 1, %bound ], [ 2, %align ]
  call void @farm_sim_fault(ptr %thread, i64 %fault_kind, i64 %address, i64 %bytes, i64 -1)
  br label %nowhere
nowhere:
  ret i64 ptrtoint (ptr @spare to i64)
}

; Returns the Memory that an access must stay inside, or null if there is none.
define internal ptr @memory_of(ptr %run, i64 %origin, i64 %address) nounwind alwaysinline {
entry:
  %shared = getelementptr %Run, ptr %run, i32 0, i32 5
  %is_argument = icmp ult i64 %origin, 64
  br i1 %is_argument, label %by_argument, label %by_address
by_argument:
  %slot = getelementptr %Run, ptr %run, i32 0, i32 7, i64 %origin
  %known = load ptr, ptr %slot
  %is_new = icmp eq ptr %known, null
  br i1 %is_new, label %look_up, label %done
look_up:
  %arguments_field = getelementptr %Launch, ptr %run, i32 0, i32 4
  %arguments = load ptr, ptr %arguments_field
  %argument_slot = getelementptr ptr, ptr %arguments, i64 %origin
  %argument = load ptr, ptr %argument_slot
  %base = load i64, ptr %argument
  %pointed_into = call ptr @buffer_around(ptr %run, i64 %base)
  store ptr %pointed_into, ptr %slot
  br label %done
by_address:
  %says_shared = icmp eq i64 %origin, -2
  %lies_in_shared = call i1 @holds(ptr %shared, i64 %address)
  %is_shared = or i1 %says_shared, %lies_in_shared
  br i1 %is_shared, label %done, label %search
search:
  %found = call ptr @buffer_around(ptr %run, i64 %address)
  br label %done
done:
  %memory = phi ptr [ %known, %by_argument ], [ %pointed_into, %look_up ], [ %shared, %by_address ], [ %found, %search ]
  ret ptr %memory
}

define internal i1 @holds(ptr %memory, i64 %address) nounwind alwaysinline {
  %record = load %Memory, ptr %memory
  %start = extractvalue %Memory %record, 0
  %size = extractvalue %Memory %record, 1
  %offset = sub i64 %address, %start
  %holds = icmp ult i64 %offset, %size
  ret i1 %holds
}

; Returns the first buffer that holds an address, or null.
define internal ptr @buffer_around(ptr %run, i64 %address) nounwind noinline {
entry:
  %memories_field = getelementptr %Run, ptr %run, i32 0, i32 6
  %memories = load ptr, ptr %memories_field
  %count_field = getelementptr %Launch, ptr %run, i32 0, i32 7
  %count = load i64, ptr %count_field
  br label %test
test:
  %number = phi i64 [ 0, %entry ], [ %next, %search ]
  %is_over = icmp eq i64 %number, %count
  br i1 %is_over, label %none, label %search
search:
  %memory = getelementptr %Memory, ptr %memories, i64 %number
  %is_found = call i1 @holds(ptr %memory, i64 %address)
  %next = add i64 %number, 1
  br i1 %is_found, label %found, label %test
found:
  ret ptr %memory
none:
  ret ptr null
}

; Records a launch's first fault. Where a barrier is missing, the reader may happen to run before the writer, and so
; seem to read unwritten memory. The race that the writer then finds is the cause, and takes that fault's place.
define hidden void @farm_sim_fault(ptr %thread, i64 %kind, i64 %address, i64 %bytes, i64 %other) nounwind noinline {
  %run = load ptr, ptr %thread
  %fault = getelementptr %Launch, ptr %run, i32 0, i32 9
  %earlier = load i64, ptr %fault
  %is_first = icmp eq i64 %earlier, 0
  %was_unwritten = icmp eq i64 %earlier, 4
  %is_race = icmp eq i64 %kind, 3
  %is_cause = and i1 %was_unwritten, %is_race
  %counts = or i1 %is_first, %is_cause
  br i1 %counts, label %record, label %done
record:
  %number_field = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %number = load i64, ptr %number_field
  %block_field = getelementptr %Launch, ptr %run, i32 0, i32 2
  %block = load [3 x i64], ptr %block_field
  %with_kind = insertvalue %Fault poison, i64 %kind, 0
  %with_address = insertvalue %Fault %with_kind, i64 %address, 1
  %with_bytes = insertvalue %Fault %with_address, i64 %bytes, 2
  %with_thread = insertvalue %Fault %with_bytes, i64 %number, 3
  %with_block = insertvalue %Fault %with_thread, [3 x i64] %block, 4
  %whole = insertvalue %Fault %with_block, i64 %other, 5
  store %Fault %whole, ptr %fault
  br label %done
done:
  ret void
}
