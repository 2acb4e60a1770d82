// Notes for the exit summary: why memory did not stream.
#pragma once

namespace forefetch {

void NoteOversizedDoNotStream();
// One has turned out to hold tensors. Any other is noted again at its next launch.
void WithdrawOversizedNote();
void NoteOwnMappingsDoNotStream();

}  // namespace forefetch
