/* One UCX endpoint for the process. Each call spins until it is done, and returns a ucs_status_t. */
#include <stdbool.h>
#include <ucp/api/ucp.h>

static ucp_worker_h worker;
static ucp_ep_h endpoint;

int start(ucp_address_t **address, size_t *address_bytes) {
    const ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    const ucp_worker_params_t one_thread = {
        .field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
        .thread_mode = UCS_THREAD_MODE_SINGLE,
    };
    ucp_context_h context;
    ucs_status_t status = ucp_init(&features, NULL, &context);
    if (status == UCS_OK) status = ucp_worker_create(context, &one_thread, &worker);
    return status == UCS_OK ? ucp_worker_get_address(worker, address, address_bytes) : status;
}

int meet(const ucp_address_t *address) {
    const ucp_ep_params_t peer = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    return ucp_ep_create(worker, &peer, &endpoint);
}

/* Sends or receives the pieces as one message. */
int move_pieces(ucp_dt_iov_t *pieces, int count, bool sending) {
    const ucp_request_param_t list = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = ucp_dt_make_iov()};
    ucs_status_ptr_t request = sending ? ucp_tag_send_nbx(endpoint, pieces, count, 0, &list)
                                       : ucp_tag_recv_nbx(worker, pieces, count, 0, 0, &list);
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) ucp_worker_progress(worker);
    ucp_request_free(request);
    return status;
}
