#pragma once

// Marks what a shared build of the library exports. Everything else is hidden.
#define REGARD_API [[gnu::visibility("default")]]
// Marks a private class within one of those.
#define REGARD_PRIVATE [[gnu::visibility("hidden")]]
