; What the scheduler and the checks do for a block that has an Extension, which is how emulation adds Hopper's
; mbarriers and asynchronous operations (emulation/hopper/). A block without one pays only for a test of the pointer.

define internal ptr @extension_of(ptr %run) nounwind alwaysinline {
  %field = getelementptr %Run, ptr %run, i32 0, i32 10
  %extension = load ptr, ptr %field
  ret ptr %extension
}

; Shows the extension an access that is in bounds, if it is to shared memory.
define internal void @show_access(ptr %thread, ptr %memory, i64 %address, i64 %bytes, i64 %kind) nounwind alwaysinline {
entry:
  %run = load ptr, ptr %thread
  %extension = call ptr @extension_of(ptr %run)
  %exists = icmp ne ptr %extension, null
  %shared = getelementptr %Run, ptr %run, i32 0, i32 5
  %is_shared = icmp eq ptr %memory, %shared
  %shows = and i1 %exists, %is_shared
  br i1 %shows, label %show, label %done
show:
  %on_access = load ptr, ptr %extension
  %word = ptrtoint ptr %thread to i64
  call void %on_access(i64 %word, i64 %address, i64 %bytes, i64 %kind)
  br label %done
done:
  ret void
}

define internal void @end_extension(ptr %run, ptr %threads) nounwind {
entry:
  %extension = call ptr @extension_of(ptr %run)
  %exists = icmp ne ptr %extension, null
  br i1 %exists, label %end, label %done
end:
  %field = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %on_end = load ptr, ptr %field
  %word = ptrtoint ptr %threads to i64
  call void %on_end(i64 %word)
  br label %done
done:
  ret void
}

; Says whether the vector clock of this thread's warp orders a stamped access before it. Of a stamp that stands for
; several warps only the first is known, so a race with one of the others can be missed.
define internal i1 @is_acquired(ptr %thread, i64 %stamp) nounwind noinline {
entry:
  %run = load ptr, ptr %thread
  %extension = call ptr @extension_of(ptr %run)
  %exists = icmp ne ptr %extension, null
  br i1 %exists, label %look, label %none
look:
  %number_field = getelementptr %Thread, ptr %thread, i32 0, i32 2
  %number = load i64, ptr %number_field
  %own_warp = lshr i64 %number, 5
  %its_number = and i64 %stamp, 1023
  %its_warp = lshr i64 %its_number, 5
  %entry_field = getelementptr %Extension, ptr %extension, i32 0, i32 2, i64 %own_warp, i64 %its_warp
  %time = load i64, ptr %entry_field
  %is_acquired = icmp ult i64 %stamp, %time
  ret i1 %is_acquired
none:
  ret i1 false
}

define hidden i64 @farm_sim_tick(ptr %thread) nounwind {
  %run = load ptr, ptr %thread
  %now = call i64 @tick(ptr %run)
  ret i64 %now
}

; Records a fault of kind 10, which a string describes. If %bytes is not 0, the fault is about that access.
define hidden void @farm_sim_broken_rule(ptr %thread, ptr %text, i64 %address, i64 %bytes) nounwind {
  %word = ptrtoint ptr %text to i64
  call void @farm_sim_fault(ptr %thread, i64 10, i64 %address, i64 %bytes, i64 %word)
  ret void
}

; Returns the first of these threads that watches a word, or null.
define internal ptr @first_watcher(ptr %threads, i64 %count) nounwind noinline {
entry:
  br label %each
each:
  %number = phi i64 [ 0, %entry ], [ %next, %advance ]
  %thread = getelementptr %Thread, ptr %threads, i64 %number
  %reason_field = getelementptr %Thread, ptr %thread, i32 0, i32 3
  %reason = load i64, ptr %reason_field
  %watches = icmp eq i64 %reason, -1
  br i1 %watches, label %found, label %advance
advance:
  %next = add i64 %number, 1
  %has_more = icmp ult i64 %next, %count
  br i1 %has_more, label %each, label %none
found:
  ret ptr %thread
none:
  ret ptr null
}

; Resumes each thread whose word has changed, or with %times_out every watcher, and runs its warp on.
; Says whether any word had changed.
define internal i1 @wake_watchers(ptr %threads, i64 %count, i1 %times_out) nounwind noinline {
entry:
  br label %each
each:
  %number = phi i64 [ 0, %entry ], [ %next, %advance ]
  %any_so_far = phi i1 [ false, %entry ], [ %any, %advance ]
  %thread = getelementptr %Thread, ptr %threads, i64 %number
  %reason_field = getelementptr %Thread, ptr %thread, i32 0, i32 3
  %reason = load i64, ptr %reason_field
  %watches = icmp eq i64 %reason, -1
  br i1 %watches, label %compare, label %woken
compare:
  %address_field = getelementptr %Thread, ptr %thread, i32 0, i32 5
  %address = load ptr, ptr %address_field
  %now = load i32, ptr %address
  %before_field = getelementptr %Thread, ptr %thread, i32 0, i32 6
  %before = load i32, ptr %before_field
  %differs = icmp ne i32 %now, %before
  %wakes = or i1 %differs, %times_out
  br i1 %wakes, label %wake, label %woken
wake:
  call void @resume(ptr %thread)
  br label %woken
woken:
  %has_changed = phi i1 [ false, %each ], [ false, %compare ], [ %differs, %wake ]
  %any = or i1 %any_so_far, %has_changed
  %next = add i64 %number, 1
  %has_more = icmp ult i64 %next, %count
  %lane = and i64 %number, 31
  %is_earlier_lane = icmp ult i64 %lane, 31
  %warp_goes_on = and i1 %has_more, %is_earlier_lane
  br i1 %warp_goes_on, label %advance, label %settle
settle:
  %first = sub i64 %number, %lane
  %warp = getelementptr %Thread, ptr %threads, i64 %first
  %lanes = add i64 %lane, 1
  call void @run_warp(ptr %warp, i64 %lanes)
  br label %advance
advance:
  br i1 %has_more, label %each, label %done
done:
  ret i1 %any
}

@deadlock = private constant [77 x i8] c"deadlock: a thread waits for a phase of a barrier that nothing will complete\00"

; Runs the block until no thread watches a word. When none can go on, their waits time out, since a kernel may only have
; been peeking at a barrier. A thousand timeouts in a row are a deadlock.
define internal void @run_watchers(ptr %run, ptr %threads, i64 %count) nounwind noinline {
entry:
  %extension = call ptr @extension_of(ptr %run)
  %exists = icmp ne ptr %extension, null
  br i1 %exists, label %round, label %done
round:
  %stalls = phi i64 [ 0, %entry ], [ %new_stalls, %wake ]
  %watcher = call ptr @first_watcher(ptr %threads, i64 %count)
  %is_settled = icmp eq ptr %watcher, null
  %has_faulted = call i1 @has_faulted(ptr %run)
  %is_over = or i1 %is_settled, %has_faulted
  br i1 %is_over, label %done, label %wake
wake:
  %times_out = icmp ne i64 %stalls, 0
  %has_progressed = call i1 @wake_watchers(ptr %threads, i64 %count, i1 %times_out)
  %more_stalls = add i64 %stalls, 1
  %new_stalls = select i1 %has_progressed, i64 0, i64 %more_stalls
  %has_hope = icmp ult i64 %new_stalls, 1000
  br i1 %has_hope, label %round, label %fault
fault:
  call void @farm_sim_broken_rule(ptr %watcher, ptr @deadlock, i64 0, i64 0)
  br label %done
done:
  ret void
}
