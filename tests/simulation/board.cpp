#include "simulation/board.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

#include "simulation/settings.h"

namespace brigade::simulation {

Board::Board(std::string id, int ranks)
    : id(std::move(id)),
      ranks(ranks),
      path_(variable("SIMULATION_FOLDER").value_or("/dev/shm") + "/nccl-" + this->id),
      bytes_((1 + ranks) * sizeof(Seat) + sizeof(Pipe) * ranks * ranks) {
  const int file = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  const bool sized = file >= 0 && ftruncate(file, static_cast<off_t>(bytes_)) == 0;
  memory_ = sized ? mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
  const int error = errno;
  close(file);
  if (memory_ == MAP_FAILED) throw std::system_error(error, std::generic_category(), path_);
}

Board::~Board() {
  remove_name();
  munmap(memory_, bytes_);
}

void Board::remove_name() const { unlink(path_.c_str()); }

}  // namespace brigade::simulation
