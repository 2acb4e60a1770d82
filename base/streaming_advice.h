// Notes for the exit summary: why memory did not stream, and which setting would let it.
#pragma once

namespace forefetch {

void NoteOversizedDoNotStream();
void NoteOwnMappingsDoNotStream();

}  // namespace forefetch
