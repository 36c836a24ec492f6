"""`sennit.checkup`: the doctor for a training loop that the user wrote."""
