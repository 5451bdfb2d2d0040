// The checks and copies around every public layer, and the tape.
#include "layers/core.h"
#include "layers/view_rows.h"

namespace regard {
namespace layers {
namespace {

/// The offsets of rows with these axes, which the pass keeps.
Integers offsets_of(Pass& pass, const Checker& check, Checker::Name name, const Dims& axes,
                    Integers given) {
  if (!given.empty()) {
    if (axes.size() != 1) {
      check.refuse(name, " are given for rows shaped ", axes, ", expected one axis of tokens");
    }
    check_offsets(check, name, given, axes[0]);
    return copy_integers(pass, view_of(given));
  }
  int64_t sequences = 1;  // With a length of 0, nothing has yet limited the other axes.
  for (const int64_t size : drop_last(axes, 1)) {
    sequences = std::min(sequences, max_rows + 1) * std::min(size, max_rows + 1);
  }
  check.in_range("the number of sequences", sequences, 0, max_rows);
  return even_offsets(pass, sequences, axes.size() == 0 ? 1 : axes[-1]);
}

/// Returns the axes of x's rows.
Dims check_x(const Checker& check, const Core& core, const ConstView& x) {
  if (core.inputs > 0) {
    check_rows(check, "x", x, core.inputs);
    return drop_last(x.shape(), 1);
  }
  check.well_formed("x", x);
  check.integer("x", x);
  check.in_range("the rank of x", x.rank(), 0, Dims::max_rank - 1);
  check.in_range("the number of tokens", element_count(x.shape()), 0, max_rows);
  return x.shape();
}

void check_continued(const Checker& check, const ForwardOptions& options, int64_t sequences) {
  if (options.cache == nullptr) {
    if (!options.sequences.empty()) check.refuse("sequences are given, expected a cache too");
    return;
  }
  if (options.tape != nullptr) check.refuse("a cache and a tape are given, expected one at most");
  if (options.source) check.refuse("a cache and a source are given, expected one at most");
  if (std::ssize(options.sequences) != sequences) {
    check.refuse("sequences has ", options.sequences.size(), " ids, expected ", sequences,
                 ", one for each sequence of x");
  }
  std::vector<int64_t> sorted(options.sequences.begin(), options.sequences.end());
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    check.refuse("sequences has ", *twice, " twice, expected each id once");
  }
}

void add_source(Pass& pass, const Core& core, const ForwardOptions& options, Given& given) {
  const Checker& check = given.check;
  if (!options.source) {
    if (!options.source_offsets.empty()) check.refuse("source_offsets are given without a source");
    return;
  }
  if (core.source_width == 0) check.refuse("source is given, expected none for this layer");
  check_rows(check, "source", *options.source, core.source_width);
  given.source_offsets = offsets_of(pass, check, "source_offsets",
                                    drop_last(options.source->shape(), 1), options.source_offsets);
  if (given.source_offsets.size() != given.batch.offsets.size()) {
    check.refuse("source has ", given.source_offsets.size() - 1, " sequences, expected the ",
                 given.batch.sequences(), " of x");
  }
  given.source =
      pass.trains() ? copy_rows(pass, *options.source) : read_rows(pass, *options.source);
}

}  // namespace
}  // namespace layers

struct Tape::State {
  struct Record {
    std::shared_ptr<const layers::Core> core;
    Stack::Mark mark;
    Dims axes;  // Of the rows of x.
    std::optional<Dims> source_shape;
    layers::Backward backward;
  };

  Stack stack;
  std::vector<Record> records;
  Stack::Mark top;  // After the last forward call that succeeded.
};

Tape::Tape() : state_(std::make_unique<State>()) {}
Tape::~Tape() = default;

void Tape::clear() {
  state_->records.clear();
  state_->top = {};
}

Layer::Layer(std::shared_ptr<const layers::Core> core) : core_(std::move(core)) {}

const std::vector<Parameter>& Layer::parameters() const {
  return core_->parameters;
}

const Parameter& Layer::parameter(std::string_view name) const {
  std::string names;
  for (const Parameter& parameter : parameters()) {
    if (parameter.name() == name) return parameter;
    names.append(names.empty() ? "" : ", ").append(parameter.name());
  }
  Checker(core_->name).refuse("there is no parameter \"", name, "\", expected one of ", names);
}

void Layer::forward(const ConstView& x, const View& y, const ForwardOptions& options) const {
  using namespace layers;
  const Checker check(core_->name);
  const Dims axes = check_x(check, *core_, x);
  check_result(check, "y", y, concat(axes, {core_->outputs}));
  Tape::State* tape = options.tape == nullptr ? nullptr : options.tape->state_.get();
  if (tape != nullptr) {
    check_trainable(check, parameters());
    tape->stack.release(tape->top);
  }

  Pass pass(options.executor, tape == nullptr ? nullptr : &tape->stack);
  const Integers offsets = offsets_of(pass, check, "offsets", axes, options.offsets);
  check_continued(check, options, std::ssize(offsets) - 1);
  const Continued continued{options.cache, options.sequences};
  Given given{check, Batch(pass, offsets, continued, options.layer), options.layer};
  add_source(pass, *core_, options, given);
  if (core_->inputs == 0) {
    given.ids = copy_integers(pass, x);
  } else {
    given.x = pass.trains() || x.data() == y.data() ? copy_rows(pass, x) : read_rows(pass, x);
  }

  Rollback rollback(pass, continued, options.layer, 1);
  const ResultRows result(pass, y);
  Backward backward = core_->forward(pass, given, result.matrix());
  result.finish(pass);
  rollback.keep();
  if (tape == nullptr) return;
  const auto source_shape = options.source ? std::optional(options.source->shape()) : std::nullopt;
  tape->records.push_back({core_, tape->top, axes, source_shape, std::move(backward)});
  tape->top = tape->stack.mark();
}

void Layer::backward(Tape& tape, const ConstView& d_y, const BackwardOptions& options) const {
  using namespace layers;
  const Checker check(core_->name);
  std::vector<Tape::State::Record>& records = tape.state_->records;
  if (records.empty() || records.back().core != core_) {
    check.refuse("the tape's last forward call is ", records.empty() ? "none" : "another layer's",
                 ", expected this layer's: backward calls go in reverse order");
  }
  const Dims axes = records.back().axes;
  const std::optional<Dims> source_shape = records.back().source_shape;
  check.input("d_y", d_y, d_y.dtype(), concat(axes, {core_->outputs}));
  check.floating("d_y", d_y);
  if (options.d_x && core_->inputs == 0) check.refuse("d_x is given, but ids have no gradient");
  if (options.d_x) check_result(check, "d_x", *options.d_x, concat(axes, {core_->inputs}));
  if (options.d_source && !source_shape) check.refuse("d_source is given, but no source was");
  if (options.d_source) check_result(check, "d_source", *options.d_source, *source_shape);

  Pass pass(options.executor);
  std::optional<ResultRows> d_x;
  std::optional<ResultRows> d_source;
  if (options.d_x) d_x.emplace(pass, *options.d_x);
  if (options.d_source) d_source.emplace(pass, *options.d_source);
  const bool shared = options.d_x && options.d_x->data() == d_y.data();
  const ConstMatrix rows = shared ? copy_rows(pass, d_y) : read_rows(pass, d_y);

  const Backward backward = std::move(records.back().backward);
  tape.state_->top = records.back().mark;
  records.pop_back();
  backward(pass, rows, d_x ? d_x->matrix() : Matrix{}, d_source ? d_source->matrix() : Matrix{});
  if (d_x) d_x->finish(pass);
  if (d_source) d_source->finish(pass);
}

}  // namespace regard
