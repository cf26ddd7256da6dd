#include "tasks/task.h"

// Each name is a folder of src/tasks that defines NAME::kind().
#define DSTRAIN_TASKS(X) X(squad) X(mlm) X(lm) X(chat) X(text_classify) X(token_classify) X(classify)

namespace dstrain::tasks {

#define DSTRAIN_DECLARE(name) \
  namespace name {            \
  TaskKind kind();            \
  }
DSTRAIN_TASKS(DSTRAIN_DECLARE)

std::span<const TaskKind> kinds() {
#define DSTRAIN_CALL(name) name::kind(),
  static const TaskKind kKinds[] = {DSTRAIN_TASKS(DSTRAIN_CALL)};
  return kKinds;
}

}  // namespace dstrain::tasks
