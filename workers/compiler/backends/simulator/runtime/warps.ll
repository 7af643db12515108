; Runs a warp's lanes through their exchanges, warp barriers and warp-wide operations, until each has ended or waits at
; a block-wide barrier.

; Records why and where a thread is about to suspend.
define hidden void @farm_sim_wait(ptr %thread, i64 %reason, i64 %site, i64 %lanes, i32 %word) nounwind {
  %reason_field = getelementptr %Thread, ptr %thread, i32 0, i32 3
  store i64 %reason, ptr %reason_field
  %site_field = getelementptr %Thread, ptr %thread, i32 0, i32 4
  store i64 %site, ptr %site_field
  %lanes_field = getelementptr %Thread, ptr %thread, i32 0, i32 5
  store i64 %lanes, ptr %lanes_field
  %word_field = getelementptr %Thread, ptr %thread, i32 0, i32 6
  store i32 %word, ptr %word_field
  ret void
}

; Records the warp-wide operation that a thread is about to suspend for.
define hidden void @farm_sim_join(ptr %thread, i64 %site, ptr %function, i64 %argument) nounwind {
  call void @farm_sim_wait(ptr %thread, i64 4, i64 %site, i64 -1, i32 0)
  %function_field = getelementptr %Thread, ptr %thread, i32 0, i32 9
  store ptr %function, ptr %function_field
  %argument_field = getelementptr %Thread, ptr %thread, i32 0, i32 10
  store i64 %argument, ptr %argument_field
  ret void
}

; Runs the warp-wide operation that a group of lanes waits for, if that is why they wait. It needs every lane of the
; warp, so unlike a shuffle it is a fault for one to have ended, or for the block's last warp to be partial.
define internal void @operate(ptr %warp, i64 %group) nounwind {
entry:
  %lane = call i64 @llvm.cttz.i64(i64 %group, i1 true)
  %thread = getelementptr %Thread, ptr %warp, i64 %lane
  %reason_field = getelementptr %Thread, ptr %thread, i32 0, i32 3
  %reason = load i64, ptr %reason_field
  %is_operation = icmp eq i64 %reason, 4
  br i1 %is_operation, label %count, label %done
count:
  %run = load ptr, ptr %warp
  %size_field = getelementptr %Launch, ptr %run, i32 0, i32 3
  %size = load i64, ptr %size_field
  %present = call i64 @llvm.ctpop.i64(i64 %group)
  %is_whole = icmp eq i64 %present, %size
  br i1 %is_whole, label %call, label %fault
call:
  %function_field = getelementptr %Thread, ptr %thread, i32 0, i32 9
  %function = load ptr, ptr %function_field
  %argument_field = getelementptr %Thread, ptr %thread, i32 0, i32 10
  %argument = load i64, ptr %argument_field
  call void %function(ptr %warp, i64 %argument)
  br label %done
fault:
  call void @farm_sim_fault(ptr %thread, i64 7, i64 0, i64 0, i64 -3)
  br label %done
done:
  ret void
}

; Resumes a thread. Its wait is cleared first, so that it counts as having ended unless it waits again.
define internal void @resume(ptr %thread) nounwind {
  call void @farm_sim_wait(ptr %thread, i64 0, i64 0, i64 0, i32 0)
  %frame_field = getelementptr %Thread, ptr %thread, i32 0, i32 7
  %frame = load ptr, ptr %frame_field
  call void @llvm.coro.resume(ptr %frame)
  ret void
}

; Advances the clock, and returns it. The step is 4096 because races.ll keeps its own fields in the low 12 bits.
define internal i64 @tick(ptr %run) nounwind {
  %field = getelementptr %Run, ptr %run, i32 0, i32 1
  %before = load i64, ptr %field
  %now = add i64 %before, 4096
  store i64 %now, ptr %field
  ret i64 %now
}

; Returns the lanes that may go on together with %thread, or 0 if one that it waits for is somewhere else.
; Nothing waits for a lane that has ended.
define internal i64 @group_of(ptr %thread, ptr %warp, i64 %count) nounwind noinline {
entry:
  %own_site_field = getelementptr %Thread, ptr %thread, i32 0, i32 4
  %own_site = load i64, ptr %own_site_field
  br label %each
each:
  %lane = phi i64 [ 0, %entry ], [ %next, %each ]
  %here_so_far = phi i64 [ 0, %entry ], [ %here, %each ]
  %alive_so_far = phi i64 [ 0, %entry ], [ %alive, %each ]
  %site_field = getelementptr %Thread, ptr %warp, i64 %lane, i32 4
  %site = load i64, ptr %site_field
  %bit = shl i64 1, %lane
  %is_here = icmp eq i64 %site, %own_site
  %here_bit = select i1 %is_here, i64 %bit, i64 0
  %here = or i64 %here_so_far, %here_bit
  %is_alive = icmp ne i64 %site, 0
  %alive_bit = select i1 %is_alive, i64 %bit, i64 0
  %alive = or i64 %alive_so_far, %alive_bit
  %next = add i64 %lane, 1
  %has_more = icmp ult i64 %next, %count
  br i1 %has_more, label %each, label %decide
decide:
  %named_field = getelementptr %Thread, ptr %thread, i32 0, i32 5
  %named = load i64, ptr %named_field
  %takes_any = icmp eq i64 %named, 0
  %wanted = select i1 %takes_any, i64 %here, i64 %named
  %needed = and i64 %wanted, %alive
  %present = and i64 %needed, %here
  %is_complete = icmp eq i64 %present, %needed
  %group = select i1 %is_complete, i64 %needed, i64 0
  ret i64 %group
}

; Publishes the words that a group of lanes offers, and resumes those lanes. The words of all other lanes are filled
; with the byte 0xDB, so that a kernel which reads one gets a conspicuous value.
define internal void @release(ptr %warp, i64 %group) nounwind noinline {
entry:
  %run = load ptr, ptr %warp
  %group_field = getelementptr %Run, ptr %run, i32 0, i32 9
  store i64 %group, ptr %group_field
  %words = getelementptr %Run, ptr %run, i32 0, i32 8
  call void @llvm.memset.p0.i64(ptr %words, i8 -37, i64 256, i1 false)
  %now = call i64 @tick(ptr %run)
  br label %publish
publish:
  %unpublished = phi i64 [ %group, %entry ], [ %still_unpublished, %publish ]
  %lane = call i64 @llvm.cttz.i64(i64 %unpublished, i1 true)
  %word_field = getelementptr %Thread, ptr %warp, i64 %lane, i32 6
  %word = load i32, ptr %word_field
  %slot = getelementptr i32, ptr %words, i64 %lane
  store i32 %word, ptr %slot
  %reason_field = getelementptr %Thread, ptr %warp, i64 %lane, i32 3
  %reason = load i64, ptr %reason_field
  %is_barrier = icmp eq i64 %reason, 3
  %passed_field = getelementptr %Thread, ptr %warp, i64 %lane, i32 8
  %passed = load i64, ptr %passed_field
  %latest = select i1 %is_barrier, i64 %now, i64 %passed
  store i64 %latest, ptr %passed_field
  %still_unpublished = call i64 @without_lowest(i64 %unpublished)
  %are_published = icmp eq i64 %still_unpublished, 0
  br i1 %are_published, label %resume, label %publish
resume:
  %waiting = phi i64 [ %group, %publish ], [ %still_waiting, %resume ]
  %resumed = call i64 @llvm.cttz.i64(i64 %waiting, i1 true)
  %thread = getelementptr %Thread, ptr %warp, i64 %resumed
  call void @resume(ptr %thread)
  %still_waiting = call i64 @without_lowest(i64 %waiting)
  %are_resumed = icmp eq i64 %still_waiting, 0
  br i1 %are_resumed, label %done, label %resume
done:
  ret void
}

define internal i64 @without_lowest(i64 %lanes) nounwind {
  %below = sub i64 %lanes, 1
  %rest = and i64 %lanes, %below
  ret i64 %rest
}

; Releases groups of waiting lanes until none is left, and records a fault if some can never go on.
; The group that waits earliest in the code goes first, so that lanes which took different branches meet again where
; the branches join, as they do on a GPU.
define internal void @run_warp(ptr %warp, i64 %count) nounwind noinline {
entry:
  br label %round
round:
  br label %each
each:
  %lane = phi i64 [ 0, %round ], [ %next, %advance ]
  %best_site = phi i64 [ -1, %round ], [ %new_site, %advance ]
  %best_group = phi i64 [ 0, %round ], [ %new_group, %advance ]
  %stuck = phi ptr [ null, %round ], [ %new_stuck, %advance ]
  %thread = getelementptr %Thread, ptr %warp, i64 %lane
  %reason_field = getelementptr %Thread, ptr %thread, i32 0, i32 3
  %reason = load i64, ptr %reason_field
  %site_field = getelementptr %Thread, ptr %thread, i32 0, i32 4
  %site = load i64, ptr %site_field
  %waits_for_lanes = icmp sge i64 %reason, 2
  %is_earlier = icmp ult i64 %site, %best_site
  %is_candidate = and i1 %waits_for_lanes, %is_earlier
  br i1 %is_candidate, label %gather, label %advance
gather:
  %group = call i64 @group_of(ptr %thread, ptr %warp, i64 %count)
  %is_complete = icmp ne i64 %group, 0
  br i1 %is_complete, label %take, label %advance
take:
  br label %advance
advance:
  %new_site = phi i64 [ %best_site, %each ], [ %best_site, %gather ], [ %site, %take ]
  %new_group = phi i64 [ %best_group, %each ], [ %best_group, %gather ], [ %group, %take ]
  %new_stuck = phi ptr [ %stuck, %each ], [ %thread, %gather ], [ %stuck, %take ]
  %next = add i64 %lane, 1
  %has_more = icmp ult i64 %next, %count
  br i1 %has_more, label %each, label %decide
decide:
  %can_go = icmp ne i64 %new_group, 0
  br i1 %can_go, label %go, label %settled
go:
  call void @operate(ptr %warp, i64 %new_group)
  call void @release(ptr %warp, i64 %new_group)
  br label %round
settled:
  %is_stuck = icmp ne ptr %new_stuck, null
  br i1 %is_stuck, label %excuse, label %done
excuse:
  ; A lane that waits at an mbarrier may still come.
  %watcher = call ptr @first_watcher(ptr %warp, i64 %count)
  %is_hopeless = icmp eq ptr %watcher, null
  br i1 %is_hopeless, label %fault, label %done
fault:
  %stuck_reason_field = getelementptr %Thread, ptr %new_stuck, i32 0, i32 3
  %stuck_reason = load i64, ptr %stuck_reason_field
  %is_operation = icmp eq i64 %stuck_reason, 4
  %detail = select i1 %is_operation, i64 -3, i64 -1
  call void @farm_sim_fault(ptr %new_stuck, i64 7, i64 0, i64 0, i64 %detail)
  br label %done
done:
  ret void
}
