/* Each thread's last error, which farm_error returns. */

static __thread char last_error[4096];

const char *farm_error(void) { return last_error; }

/* Appends to a string, and drops whatever does not fit in its room. */
__attribute__((format(printf, 3, 4))) static void append(char *text, size_t room, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(text + strlen(text), room - strlen(text), format, values);
  va_end(values);
}

/* Sets this thread's last error, and returns `status`. The values may include the last error itself. */
__attribute__((format(printf, 2, 3))) static int32_t fail(int32_t status, const char *format, ...) {
  char message[sizeof last_error];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  strcpy(last_error, message);
  return status;
}
