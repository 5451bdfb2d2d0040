#pragma once

// Marks what a shared build of the library exports. Everything else is hidden.
#define REGARD_API [[gnu::visibility("default")]]
