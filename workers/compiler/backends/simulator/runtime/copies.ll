; Asynchronous copies from global to shared memory.
;
; The bytes move as soon as a copy starts, but races.ll marks its destination as in flight until the thread has waited
; for it. Any access to those bytes is then a fault, so a missing wait shows whatever the timing would be on a GPU.
; The wait counts as the thread's write, so other threads need a barrier after it.

; A Copy is one that is in flight. Each Thread has a list of its own.
%Copy = type {
  ptr,  ; 0: the next in the list
  i64,  ; 1: the address of its destination
  i64,  ; 2: its size
  i64   ; 3: its group, which is how many groups the thread had committed before it
}

declare ptr @malloc(i64)

; Starts a copy that writes %bytes bytes: the first %read from %from, and then zeros. Both addresses must be aligned to
; %bytes. %origin is that of %from, as for @farm_sim_check, or -3 for a table of constants, which is not checked.
define hidden void @farm_sim_start_copy(ptr %thread, i64 %origin, i64 %from, i64 %to, i64 %bytes, i64 %read) nounwind {
entry:
  %target_address = call i64 @farm_sim_check(ptr %thread, i64 -2, i64 %to, i64 %bytes, i64 %bytes, i64 6) noinline
  %target = inttoptr i64 %target_address to ptr
  call void @llvm.memset.p0.i64(ptr %target, i8 0, i64 %bytes, i1 false)
  %taken = call i64 @llvm.umin.i64(i64 %read, i64 %bytes)
  %reads = icmp ne i64 %taken, 0
  br i1 %reads, label %locate, label %allocate
locate:
  %is_constant = icmp eq i64 %origin, -3
  br i1 %is_constant, label %move, label %check
check:
  %checked = call i64 @farm_sim_check(ptr %thread, i64 %origin, i64 %from, i64 %taken, i64 %bytes, i64 0) noinline
  br label %move
move:
  %source_address = phi i64 [ %from, %locate ], [ %checked, %check ]
  %source = inttoptr i64 %source_address to ptr
  call void @llvm.memmove.p0.p0.i64(ptr %target, ptr %source, i64 %taken, i1 false)
  br label %allocate
allocate:
  %copy = call ptr @malloc(i64 32)
  %has_failed = icmp eq ptr %copy, null
  br i1 %has_failed, label %fault, label %record
record:
  %list = getelementptr %Thread, ptr %thread, i32 0, i32 12
  %others = load ptr, ptr %list
  %groups_field = getelementptr %Thread, ptr %thread, i32 0, i32 13
  %group = load i64, ptr %groups_field
  %with_next = insertvalue %Copy poison, ptr %others, 0
  %with_address = insertvalue %Copy %with_next, i64 %to, 1
  %with_size = insertvalue %Copy %with_address, i64 %bytes, 2
  %whole = insertvalue %Copy %with_size, i64 %group, 3
  store %Copy %whole, ptr %copy
  store ptr %copy, ptr %list
  ret void
fault:
  call void @farm_sim_fault(ptr %thread, i64 9, i64 0, i64 32, i64 -1)
  ret void
}

; Lands the copies of all the thread's groups but the latest %pending. With -1, those in no group yet land too.
define hidden void @farm_sim_land_copies(ptr %thread, i64 %pending) nounwind noinline {
entry:
  %list = getelementptr %Thread, ptr %thread, i32 0, i32 12
  %groups_field = getelementptr %Thread, ptr %thread, i32 0, i32 13
  %groups = load i64, ptr %groups_field
  %first_pending = sub i64 %groups, %pending
  br label %test
test:
  %link = phi ptr [ %list, %entry ], [ %copy, %each ], [ %link, %land ]
  %copy = load ptr, ptr %link
  %is_over = icmp eq ptr %copy, null
  br i1 %is_over, label %done, label %each
each:
  %record = load %Copy, ptr %copy
  %group = extractvalue %Copy %record, 3
  %is_due = icmp slt i64 %group, %first_pending
  br i1 %is_due, label %land, label %test
land:
  %address = extractvalue %Copy %record, 1
  %bytes = extractvalue %Copy %record, 2
  call i64 @farm_sim_check(ptr %thread, i64 -2, i64 %address, i64 %bytes, i64 1, i64 7) noinline
  %next = extractvalue %Copy %record, 0
  store ptr %next, ptr %link
  call void @free(ptr %copy)
  br label %test
done:
  ret void
}

; Lands whatever a block that has ended still has in flight, so that the next block does not find its marks.
define internal void @land_all_copies(ptr %threads, i64 %count) nounwind {
entry:
  br label %each
each:
  %number = phi i64 [ 0, %entry ], [ %next, %advance ]
  %thread = getelementptr %Thread, ptr %threads, i64 %number
  %list = getelementptr %Thread, ptr %thread, i32 0, i32 12
  %first = load ptr, ptr %list
  %has_copies = icmp ne ptr %first, null
  br i1 %has_copies, label %land, label %advance
land:
  call void @farm_sim_land_copies(ptr %thread, i64 -1)
  br label %advance
advance:
  %next = add i64 %number, 1
  %has_more = icmp ult i64 %next, %count
  br i1 %has_more, label %each, label %done
done:
  ret void
}
